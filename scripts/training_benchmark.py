"""Images a second, loader included: `facekit train` with its defaults beside the plain loop, in turns.

python scripts/training_benchmark.py CROPS [--seconds 20] [--batch-size N] [--rounds 2] [--cpu-time]
It uses a GPU if there is one.
"""

import argparse
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import plain_training
import pytorch_lightning as pl
import torch

from facekit.core.cache import cpu_name
from facekit.core.parallel import usable_cores
from facekit.jobs import settings
from facekit.jobs.configuration import compose
from facekit.models.fast_cpu import has_fast_bfloat16, keep_freed_memory
from facekit.tasks.kinds import task_for
from facekit.training.trainer import make_trainer

WARM_UP_STEPS = 1


class TimeIsUp(Exception):
    """Carries the images a second."""


class Stopwatch(pl.Callback):
    def __init__(self, seconds, cpu_time):
        self.seconds, self.cpu_time = seconds, cpu_time

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.global_step <= WARM_UP_STEPS:
            self.seen, self.start = 0, plain_training.now(self.cpu_time, wait=True)
            return
        self.seen += len(batch[0])
        if plain_training.now(self.cpu_time) - self.start >= self.seconds:
            raise TimeIsUp(self.seen / (plain_training.now(self.cpu_time, wait=True) - self.start))


def plain(options, backbone, mixed):
    arguments = options.crops, backbone, options.batch_size, options.seconds
    return plain_training.train(*arguments, mixed, WARM_UP_STEPS, options.cpu_time)[2]


def ours(options, backbone):
    """The steps of `facekit train`, without its validation and checkpoints, which the plain loop lacks too."""
    overrides = [f"data.root={options.crops}", f"backbone={backbone}", f"batch_size={options.batch_size}"]
    overrides += ["data.holdout=0", "trainer.max_epochs=1000", "compile=false", *["data.workers=0"] * options.cpu_time]
    config = compose("train", overrides)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as out:
        training = settings.training_of(config, settings.recipe_of(config), None)
        task = task_for(settings.network_of(config, ""), settings.request_of(config, Path(out), False, training))
        stopwatch = Stopwatch(options.seconds, options.cpu_time)
        trainer = make_trainer(Path(out), [stopwatch], **config.trainer, limit_val_batches=0)
        trainer.callbacks = [stopwatch]
        try:
            trainer.fit(task.module(training))
        except TimeIsUp as end:
            return end.args[0]


def in_a_new_process(function, *arguments):
    # So that neither side inherits the other's allocator settings.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", help="a folder for each person")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument(
        "--batch-size", type=int, default=128 if gpu else 32, help="32 is the plain loop's best on a CPU"
    )
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--backbones", nargs="+", choices=plain_training.MODELS, default=plain_training.MODELS)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine; no loader processes")
    options = parser.parse_args()
    bfloat16 = has_fast_bfloat16(torch.device("cuda" if gpu else "cpu"))
    hardware = torch.cuda.get_device_name() if gpu else f"{cpu_name()}, {usable_cores()} cores"
    print(f"{hardware}, {'with' if bfloat16 else 'without'} bfloat16, batch {options.batch_size}\n")
    # Emulated bfloat16 is far slower than fp32.
    mixed = {"Plain, fp32": False} | ({"Plain, mixed": True} if gpu or bfloat16 else {})
    print(f"| Backbone | {' | '.join(mixed)} | facekit | Against the best |\n" + "|---" * (3 + len(mixed)) + "|")
    for backbone in options.backbones:
        rounds = [
            [
                *(in_a_new_process(plain, options, backbone, x) for x in mixed.values()),
                in_a_new_process(ours, options, backbone),
            ]
            for _ in range(options.rounds)
        ]
        rates = [*map(statistics.median, zip(*rounds, strict=True))]
        print(f"| {backbone} | {' | '.join(f'{x:.1f}' for x in rates)} | {rates[-1] / max(rates[:-1]):.2f}x |")
