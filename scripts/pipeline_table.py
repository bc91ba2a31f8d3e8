"""Whole pipelines side by side: time, size, LFW from raw photos and, with --labels, the detector's WIDER AP.

python scripts/pipeline_table.py DETECTOR.onnx+RECOGNISER.onnx ... [--labels FILE --images DIR]
"""

import argparse
import functools
from pathlib import Path

from facekit import Pipeline
from facekit.core.cache import cpu_name
from facekit.core.scenes import read_scenes
from facekit.evaluation import detection
from facekit.evaluation.latency import measure_costs
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import evaluate
from facekit.runtime.engine import Compute
from facekit.runtime.timing import median_milliseconds

DATA = Path(__file__).parents[2] / "shared/data"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pipelines", nargs="+")
parser.add_argument("--labels")
parser.add_argument("--images")
parser.add_argument("--pairs", default=DATA / "lfw/pairs-folds-1-2.txt")
parser.add_argument("--photos", default=DATA / "lfw/photos")
options = parser.parse_args()

files = [name.split("+") for name in options.pipelines]
pipelines = [Pipeline(recogniser, detector) for detector, recogniser in files]
protocol = read_protocol(options.pairs, options.photos)
samples = protocol.images[:100], sorted(DATA.glob("wider/images/*/*"))[::3]
times = []
for photos in samples:
    jobs = [functools.partial(lambda x, photos: list(x.scan(photos)), x, photos) for x in pipelines]
    times.append([time / len(photos) for time in median_milliseconds(jobs, seconds=0, rounds=3)])
costs = measure_costs([pipeline.detector.model for pipeline in pipelines], Compute(threads=1), seconds=1.5)


@functools.cache
def wider_ap(detector):
    scenes = read_scenes(options.labels, options.images)
    found = detection.all_detections(Pipeline(detector=detector, min_score=detection.LEAST_SCORE), scenes)
    levels = detection.by_difficulty(scenes, DATA / "wider").values()
    return " / ".join(f"{100 * detection.average_precision(found, level):.1f}" for level in levels)


print(f"{cpu_name()}, {Compute().threads} threads, {len(protocol.same):,} pairs\n")
print(
    "| Pipeline | Detector on one thread, ms | Portrait, ms | Scene, ms | MB | LFW | TAR at 1e-4 | AP |\n"
    + "|---" * 8
    + "|"
)
for pair, pipeline, cost, portrait, scene in zip(files, pipelines, costs, *times, strict=True):
    result = evaluate(pipeline, protocol)
    print(
        f"| {' + '.join(Path(file).stem for file in pair)} | {cost.latency_ms:.2f} | {portrait:.1f} | {scene:.0f} | "
        f"{sum(Path(file).stat().st_size for file in pair) / 1e6:.2f} | {100 * result.accuracy:.2f} | "
        f"{100 * result.scores.tar_at(1e-4):.1f} | {wider_ap(pair[0]) if options.labels else ''} |",
        flush=True,
    )
