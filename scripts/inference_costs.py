"""The recogniser alone, a cold start, a search of a million faces, and memory on a large folder."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import inference_peers as peers
import numpy as np

from facekit import Gallery, Pipeline
from facekit.core.card import Calibration
from facekit.core.parallel import usable_cores
from facekit.evaluation.latency import measure_costs
from facekit.runtime.engine import Compute
from facekit.runtime.importing import import_model
from facekit.runtime.model_file import ModelFile
from facekit.runtime.timing import median_milliseconds

INSIGHTFACE_VERIFY = """
import sys, pathlib, numpy as np, inference_peers
run = inference_peers.insightface(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
a, b = (run(path)[1][0] for path in sys.argv[3:])
print(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
"""


def run(*command):
    """Seconds, and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, cwd=Path(__file__).parent
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1), command
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def recogniser_alone(data, model):
    import onnxruntime

    (ours,) = measure_costs([ModelFile.open(model)], Compute(), seconds=2)
    (fp32,) = measure_costs([ModelFile.open(model)], Compute(precision="fp32"), seconds=2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ours.threads
    session = onnxruntime.InferenceSession(data / "models" / peers.RECOGNISER, options)
    feed = {"input": np.random.default_rng(0).uniform(-1, 1, (1, 3, 112, 112)).astype(np.float32)}
    (theirs,) = median_milliseconds([lambda: session.run(None, feed)], 2)
    print(
        f"Batch 1: ONNX Runtime {theirs:.2f} ms; "
        f"facekit {ours.latency_ms:.2f} ms in {ours.precision}, {fp32.latency_ms:.2f} in fp32"
    )


def cold_start(data, models, photos):
    commands = {
        "facekit": ("-m", "facekit", "verify", *photos, *models),
        "insightface": ("-c", INSIGHTFACE_VERIFY, data / "models", usable_cores(), *photos),
    }
    times = [[run(*command)[0] for command in commands.values()] for _ in range(8)][1:]
    for name, seconds in zip(commands, zip(*times, strict=True), strict=True):
        print(f"verify from a cold process: {name} {statistics.median(seconds):.2f} s")


def search(model, work):
    rows = np.random.default_rng(0).standard_normal((1_000_000, 128), np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    with Gallery(work / "million.db", Pipeline(model)) as gallery:
        gallery.add_embeddings(map(str, range(len(rows))), rows)
        start = time.perf_counter()
        assert [match.name for match in gallery.search(rows[::99_999])] == [str(i) for i in range(0, len(rows), 99_999)]
        print(f"1,000,000 faces: the first search, which reads the file, {time.perf_counter() - start:.2f} s")
        for queries in (rows[:1], rows[:32]):
            ours, product = median_milliseconds([lambda q=queries: gallery.search(q), lambda q=queries: q @ rows.T], 2)
            print(f"  {len(queries)} at once: search {ours:.1f} ms; NumPy's product alone {product:.1f} ms")


def memory(models, photos, work):
    for count in (1000, 10_000):
        (folder := work / str(count)).mkdir()
        for index in range(count):
            (folder / f"{index}.jpg").symlink_to(photos[index % len(photos)])
        seconds, peak = run("-m", "facekit", "embed", folder, "--out", work / "out.npz", *models)
        results = (work / "out.npz").stat().st_size / 2**20
        print(f"embed, {count:,} photos: {seconds:.1f} s, peak {peak:.0f} MB, of which results {results:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).absolute(), help="a folder with models/ and lfw/")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        # Any threshold takes the same time.
        calibration = Calibration(0.001, {"0.01": 0.3, "0.001": 0.4}, 0, 0)
        import_model(data / "models" / peers.RECOGNISER, "arcface").with_card(calibration=calibration).save(
            work / "model.onnx"
        )
        import_model(data / "models" / peers.YUNET, "yunet").save(work / "yunet.onnx")
        models, photos = (
            ("--model", work / "model.onnx", "--detector", work / "yunet.onnx"),
            sorted(data.glob("lfw/photos/*/*")),
        )
        # These two come first: a child's peak memory starts from its parent's.
        cold_start(data, models, photos[:2])
        memory(models, photos, work)
        recogniser_alone(data, work / "model.onnx")
        search(work / "model.onnx", work)
