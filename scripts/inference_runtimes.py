"""Recognisers at batch 1: rewrites and int8 in facekit's sessions, and `export --for` in each runtime by itself."""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnxruntime
from inference_models import imported

from facekit.core.cache import cpu_name
from facekit.core.image import read_crop
from facekit.evaluation.latency import time_models
from facekit.runtime.agreement import agreement
from facekit.runtime.conventions import Convention
from facekit.runtime.model_file import ModelFile
from facekit.runtime.optimising import optimise
from facekit.runtime.targets import TARGETS
from facekit.runtime.timing import median_milliseconds
from facekit.runtime.tuning import choose

RECOGNISERS = ("sface", "mobilefacenet", "edgeface")


def in_facekit(model, int8, threads):
    best = choose(model, threads)
    plain = replace(best, rewrites=())
    pairs = [(model, plain), (model, best), *([(int8, choose(int8, threads, precision="int8"))] if int8 else [])]
    times = time_models(*zip(*pairs, strict=True), threads, seconds=0.6)
    return [f"{time:.2f} ({choice})" for time, (_, choice) in zip(times, pairs, strict=True)]


def by_itself(model, target, threads, faces):
    """The published form and the export, on the same faces, one session at a time."""
    exported, times, outputs = optimise(model, target, threads), [], []
    for content in (model.content, exported.model.content):
        if target == "onnxruntime":
            # Unlike `optimise`, which has several sessions open, this one can leave its threads spinning.
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            session = onnxruntime.InferenceSession(content, options)
            forward = partial(lambda s, x: s.run(None, {s.get_inputs()[0].name: x}), session)
        else:
            forward = TARGETS[target](content, [model.parse().graph.output[0].name], threads)
        times += median_milliseconds([partial(forward, faces[0])], 0.6)
        outputs.append([forward(face)[0].copy() for face in faces])
        forward = session = None
    rewrites = ", ".join(exported.rewrites) or "none"
    return [rewrites, *(f"{x:.2f}" for x in times), f"{times[0] / times[1]:.2f}x", f"{agreement(*outputs):.6f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with models/ and lfw/; see data/README.md")
    parser.add_argument("--models", nargs="+", default=RECOGNISERS, choices=RECOGNISERS)
    parser.add_argument("--in", dest="places", nargs="+", default=["facekit", *TARGETS], choices=["facekit", *TARGETS])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--int8", type=Path, default=Path(), help="a folder with NAME-int8.onnx from `export --int8`")
    options = parser.parse_args()
    crops = [read_crop(path, (112, 112)) for path in sorted(options.data.glob("lfw/crops/Ab*/*"))[:16]]
    print(f"{cpu_name()}. Milliseconds in facekit: without rewrites, as chosen, and in int8.")
    print("Elsewhere: the rewrites, milliseconds as published and as exported, their ratio, and the least agreement.")
    with tempfile.TemporaryDirectory() as work:
        for name in options.models:
            model, small = ModelFile.open(imported(options.data, name, Path(work))), options.int8 / f"{name}-int8.onnx"
            faces = [Convention.of(model.card).apply(crop[None]) for crop in crops]
            for place in options.places:
                for threads in options.threads:
                    if place == "facekit":
                        cells = in_facekit(model, small.exists() and ModelFile.open(small), threads)
                    else:
                        cells = by_itself(model, place, threads, faces)
                    print(f"| {' | '.join([name, place, str(threads), *cells])} |", flush=True)
