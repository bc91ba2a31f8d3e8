"""Images a second, loader included: `facekit train` with its defaults beside the plain loop.

python scripts/training_benchmark.py CROPS [--seconds 20] [--batch-size N] [--rounds 2]
It uses a GPU if there is one.
"""

import argparse
import csv
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import plain_training
import torch

from facekit.core.cache import cpu_name
from facekit.core.parallel import usable_cores
from facekit.models.fast_cpu import has_fast_bfloat16

WARM_UP_STEPS = 2


def plain_rate(*arguments):
    return plain_training.train(*arguments, WARM_UP_STEPS)[2]


def plain(crops, backbone, batch_size, seconds, mixed):
    # A process of its own, so that neither side inherits the other's allocator settings.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(plain_rate, crops, backbone, batch_size, seconds, mixed).result()


def ours(crops, backbone, batch_size, steps):
    """The second of two short epochs, since the plain loop's first steps do not count either."""
    with tempfile.TemporaryDirectory() as out:
        settings = [f"data.root={crops}", f"backbone={backbone}", f"batch_size={batch_size}", f"out={out}"]
        short = ["trainer.max_epochs=2", f"+trainer.limit_train_batches={steps}", "data.holdout=0.001"]
        subprocess.run([sys.executable, "-m", "facekit", "train", *settings, *short], check=True, capture_output=True)
        rows = csv.DictReader(Path(out, "metrics.csv").read_text().splitlines())
        return float([row["train/images_per_second"] for row in rows if row["train/images_per_second"]][-1])


if __name__ == "__main__":
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", help="a folder for each person")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument(
        "--batch-size", type=int, default=128 if gpu else 32, help="32 is the plain loop's best on a CPU"
    )
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    bfloat16 = has_fast_bfloat16(torch.device("cuda" if gpu else "cpu"))
    hardware = torch.cuda.get_device_name() if gpu else f"{cpu_name()}, {usable_cores()} cores"
    print(f"{hardware}, {'with' if bfloat16 else 'without'} bfloat16, batch {options.batch_size}\n")
    print("| Backbone | Plain, fp32 | Plain, mixed | facekit | Against fp32 | Against mixed |\n" + "|---" * 6 + "|")
    for backbone in plain_training.MODELS:
        common, rounds = (options.crops, backbone, options.batch_size), []
        for _ in range(options.rounds):
            rates = [plain(*common, options.seconds, mixed) for mixed in (False, True)]
            rounds.append([*rates, ours(*common, max(3, round(options.seconds * max(rates) / options.batch_size)))])
        fp32, mixed, fast = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {backbone} | {fp32:.1f} | {mixed:.1f} | {fast:.1f} | {fast / fp32:.1f}x | {fast / mixed:.1f}x |")
