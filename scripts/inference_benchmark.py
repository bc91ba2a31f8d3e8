"""Photo to embedding, with the default models, beside insightface and OpenCV. Install `insightface` first.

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
from inference_models import imported

import facekit
from facekit.core.cache import cpu_name
from facekit.core.image import LazyPhoto
from facekit.core.parallel import usable_cores
from facekit.core.scenes import read_scenes
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import Evaluation
from facekit.inference.prominence import most_prominent

TIMED_LFW_PHOTOS, LARGE_PHOTOS = 150, 22
COLUMNS = {"lfw": "LFW | Faces", "accuracy": "Accuracy", "wider": "WIDER | Recall", "large": "12 MP | Recall"}
PEERS = {
    "insightface": peers.insightface,
    "OpenCV, capped at 640": functools.partial(peers.opencv, cap=640),
    "OpenCV, full size": functools.partial(peers.opencv, cap=10**6),
}
OURS = {
    "facekit": ("sface", "yunet", False),
    "facekit --quick": ("sface", "yunet", True),
    "facekit, int8": ("int8", "yunet", False),
    "facekit --quick, int8": ("int8", "yunet", True),
    "facekit --quick, SCRFD": ("sface", "scrfd", True),
}


def ways_to_run(name, work):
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
    whole = make(work, cores)

    def on_one_thread(file):
        if not hasattr(local, "run"):
            local.run = make(work, 1)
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


def measure(name, options, work, scenes):
    ways, cells = ways_to_run(name, work), [name]
    protocol = read_protocol(options.data / "lfw/pairs-folds-1-2.txt", options.data / "lfw/photos")
    for column in options.columns:
        if column == "accuracy":
            cells.append(lfw_accuracy(ways[1], protocol))
            continue
        truth = scenes.get(column)
        files = list(truth or protocol.images[:TIMED_LFW_PHOTOS])
        timed = [milliseconds(way, files, options.seconds) for way in ways[options.folder_only :]]
        (single, _), (folder, results) = timed[0], timed[-1]
        best = folder if name in OURS else min(single, folder)
        cells.append(f"{best:.1f}" if options.folder_only else f"{single:.1f} / {best:.1f}")
        if truth:
            found = sum(wider.hits(boxes, truth[file]) for file, (boxes, _) in zip(files, results, strict=True))
            cells.append(f"{100 * found / sum(map(len, truth.values())):.1f}%")
        else:
            cells.append(str(sum(len(boxes) for boxes, _ in results)))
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
    parser.add_argument("--int8", type=Path, required=True, help="SFace after `facekit export --int8`")
    parser.add_argument("--tools", nargs="+", default=[*PEERS, *OURS], choices=[*PEERS, *OURS])
    parser.add_argument("--columns", nargs="+", default=list(COLUMNS), choices=COLUMNS)
    parser.add_argument("--folder-only", action="store_true", help="do not time one photo at a time")
    parser.add_argument("--seconds", type=float, default=2, help="the least time spent on each figure")
    options = parser.parse_args()
    os.environ["OPENCV_LOG_LEVEL"] = "SILENT"
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for name in ("sface", "yunet", "scrfd"):
            imported(options.data, name, work)
        (work / "int8.onnx").write_bytes(options.int8.read_bytes())
        labelled = read_scenes(options.data / "wider/wider_face_val_bbx_gt.txt")
        scenes = {scene.path: scene.boxes[scene.counts] for scene in labelled}
        sets = {"wider": scenes, "large": enlarged(scenes, work) if "large" in options.columns else None}
        print(f"{cpu_name()}, {usable_cores()} threads. Milliseconds a photo: one at a time / by the folder.\n")
        print(f"| Tool | {' | '.join(COLUMNS[column] for column in options.columns)} |")
        for tool in options.tools:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(measure, tool, options, work, sets).result(), flush=True)
