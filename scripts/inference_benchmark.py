"""Photo to embedding, beside insightface, OpenCV and facenet-pytorch. Install `insightface` first.

Each tool runs in a process of its own, on every core. By the folder, a peer gets the better of its own threads
and a pool of single-threaded copies. Times are the best of several passes after a warm-up.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cv2
import inference_peers as peers
import numpy as np
import wider

import facekit
from facekit.core.cache import cpu_name
from facekit.core.image import LazyPhoto
from facekit.core.parallel import usable_cores
from facekit.core.scenes import read_scenes
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import Evaluation
from facekit.inference.prominence import most_prominent
from facekit.runtime.importing import import_model

TIMED_LFW_PHOTOS, LARGE_PHOTOS = 300, 22
PEERS = {
    "insightface": peers.insightface,
    "OpenCV, capped at 640": functools.partial(peers.opencv, cap=640),
    "OpenCV, full size": functools.partial(peers.opencv, cap=10**6),
    "facenet-pytorch": peers.facenet_pytorch,
}
OURS = {
    "facekit": ("float", "yunet", False),
    "facekit --quick": ("float", "yunet", True),
    "facekit, int8": ("int8", "yunet", False),
    "facekit --quick, int8": ("int8", "yunet", True),
    "facekit --quick, SCRFD": ("float", "scrfd", True),
}


def ways_to_run(name, data, work):
    """One photo at a time, and then the tool's ways of running a folder."""
    cores = usable_cores()
    if name in OURS:
        model, detector, quick = OURS[name]
        pipeline = facekit.Pipeline(work / f"{model}.onnx", work / f"{detector}.onnx", quick=quick)

        def boxed(faces, embeddings):
            return np.array([face.box for face in faces]), embeddings

        return [
            lambda files: [boxed(*pipeline.embed(file)) for file in files],
            lambda files: [boxed(scan.faces, scan.embeddings) for scan in pipeline.scan(files)],
        ]
    make, local, pool = PEERS[name], threading.local(), ThreadPoolExecutor(cores)
    whole = make(data / "models", cores)

    def on_one_thread(file):
        if not hasattr(local, "run"):
            local.run = make(data / "models", 1)
        return local.run(file)

    def singly(files):
        cv2.setNumThreads(cores)
        return list(map(whole, files))

    def pooled(files):
        cv2.setNumThreads(1)
        return list(pool.map(on_one_thread, files))

    return [singly, pooled]


def milliseconds(way, files, seconds):
    way(files[:4])
    times, start = [], time.perf_counter()
    while not times or time.perf_counter() - start < seconds:
        before = time.perf_counter()
        results = way(files)
        times.append(1000 * (time.perf_counter() - before) / len(files))
    return min(times), results


def lfw_accuracy(way, protocol):
    rows = np.zeros((len(protocol.images), 128), np.float32)
    for row, file, (boxes, embeddings) in zip(rows, protocol.images, way(protocol.images), strict=True):
        if faces := [facekit.Face(tuple(box), 1, ()) for box in boxes]:
            chosen = embeddings[faces.index(most_prominent(faces, LazyPhoto(file)))]
            row[:] = chosen / np.linalg.norm(chosen)
    result = Evaluation("", protocol, rows)
    return f"{100 * result.accuracy:.2f}%, TAR {100 * result.scores.tar_at(1e-4):.1f}"


def measure(name, data, work, scenes, seconds):
    ways, cells = ways_to_run(name, data, work), [name]
    protocol = read_protocol(data / "lfw/pairs-folds-1-2.txt", data / "lfw/photos")
    for files, truth in ((protocol.images[:TIMED_LFW_PHOTOS], None), *((list(x), x) for x in scenes)):
        (single, _), (folder, results) = (milliseconds(way, files, seconds) for way in ways)
        if truth:
            found = sum(wider.hits(boxes, truth[file]) for file, (boxes, _) in zip(files, results, strict=True))
            quality = f"{100 * found / sum(map(len, truth.values())):.1f}%"
        else:
            quality = "-" if results[0][1] is None else lfw_accuracy(ways[1], protocol)
        best = folder if name in OURS else min(single, folder)
        cells += [f"{single:.1f} / {best:.1f}", f"{sum(len(boxes) for boxes, _ in results)}; {quality}"]
    return f"| {' | '.join(cells)} |"


def enlarged(scenes, folder):
    large = {}
    for index, file in enumerate(list(scenes)[:: len(scenes) // LARGE_PHOTOS]):
        image = cv2.imread(file)
        scale = (12e6 / image.shape[0] / image.shape[1]) ** 0.5
        cv2.imwrite(
            path := str(folder / f"{index}.jpg"),
            cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC),
        )
        large[path] = scenes[file] * scale
    return large


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with models/, lfw/ and wider/; see data/README.md")
    parser.add_argument("--int8", type=Path, required=True, help="the recogniser after `facekit export --int8`")
    parser.add_argument("--tools", nargs="+", default=[*PEERS, *OURS], choices=[*PEERS, *OURS])
    parser.add_argument("--seconds", type=float, default=2, help="the least time spent on each figure")
    options = parser.parse_args()
    os.environ["OPENCV_LOG_LEVEL"] = "SILENT"
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for file, preset, name in (
            (peers.RECOGNISER, "arcface", "float"),
            (peers.YUNET, "yunet", "yunet"),
            (peers.SCRFD, "scrfd", "scrfd"),
        ):
            import_model(options.data / "models" / file, preset).save(work / f"{name}.onnx")
        (work / "int8.onnx").write_bytes(options.int8.read_bytes())
        labelled = read_scenes(options.data / "wider/wider_face_val_bbx_gt.txt")
        scenes = {scene.path: scene.boxes[scene.counts] for scene in labelled}
        sets = [scenes, enlarged(scenes, work)]
        print(f"{cpu_name()}, {usable_cores()} threads. Milliseconds a photo: one at a time / by the folder.\n")
        print("| Tool | LFW | Faces; accuracy | WIDER | Faces; recall | 12 MP | Faces; recall |\n" + "|---" * 7 + "|")
        for tool in options.tools:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(measure, tool, options.data, work, sets, options.seconds).result(), flush=True)
