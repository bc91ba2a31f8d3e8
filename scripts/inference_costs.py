"""With the default models: a cold start, and a search of a million faces."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from inference_models import imported

from facekit import Gallery, Pipeline
from facekit.core.card import Calibration
from facekit.core.parallel import usable_cores
from facekit.runtime.model_file import ModelFile
from facekit.runtime.timing import median_milliseconds

INSIGHTFACE_VERIFY = """
import sys, pathlib, numpy as np, inference_peers
run = inference_peers.insightface(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
a, b = (run(path)[1][0] for path in sys.argv[3:])
print(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
"""


def seconds_to_run(*command):
    start = time.perf_counter()
    status = subprocess.call([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, cwd=Path(__file__).parent)
    assert status in (0, 1), command
    return time.perf_counter() - start


def cold_start(work, models, photos):
    commands = {
        "facekit": ("-m", "facekit", "verify", *photos, *models),
        "insightface": ("-c", INSIGHTFACE_VERIFY, work, usable_cores(), *photos),
    }
    times = [[seconds_to_run(*command) for command in commands.values()] for _ in range(8)][1:]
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).absolute(), help="a folder with models/ and lfw/")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        # Any threshold takes the same time.
        calibration = Calibration(0.001, {"0.01": 0.3, "0.001": 0.4}, 0, 0)
        ModelFile.open(imported(data, "sface", work)).with_card(calibration=calibration).save(work / "sface.onnx")
        for name in ("yunet", "scrfd"):
            imported(data, name, work)
        models, photos = (
            ("--model", work / "sface.onnx", "--detector", work / "yunet.onnx"),
            sorted(data.glob("lfw/photos/*/*")),
        )
        cold_start(work, models, photos[:2])
        search(work / "sface.onnx", work)
