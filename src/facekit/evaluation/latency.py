"""A model's cost: size, arithmetic and time."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from facekit.core.cache import cpu_name
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import count_macs, count_parameters
from facekit.runtime.preprocessing import plain_graph
from facekit.runtime.samples import sample_pixels
from facekit.runtime.sessions.base import Choice
from facekit.runtime.sessions.table import open_session
from facekit.runtime.timing import cores_are_free, median_milliseconds
from facekit.runtime.tuning import choose


@dataclass(frozen=True)
class Cost:
    latency_ms: float
    macs: int
    parameters: int
    bytes: int
    runtime: str
    precision: str
    threads: int
    cpu: str


def time_models(
    models: Sequence[ModelFile], choices: Sequence[Choice], threads: int, seconds: float = 1.0
) -> list[float]:
    """Median milliseconds for one picture, preprocessing included, measured in turns."""
    jobs = [
        functools.partial(open_session(model, choice, threads).run, sample_pixels(model.card))
        for model, choice in zip(models, choices, strict=True)
    ]
    # Beside other work, elapsed time says who was lucky. The CPU time of one thread hardly changes.
    clock = time.process_time if threads == 1 and not cores_are_free(1) else time.perf_counter
    return median_milliseconds(jobs, seconds, 20, clock)


def measure_costs(
    models: Sequence[ModelFile], compute: Compute, seconds: float = 1.0, first_is_parent: bool = False
) -> list[Cost]:
    """A parent is not held to the int8 that was asked of its child."""
    computes = [compute.without_int8() if first_is_parent else compute, *[compute] * (len(models) - 1)]
    choices = [choose(model, x.threads, x.runtime, x.precision) for model, x in zip(models, computes, strict=True)]
    costs = []
    for model, choice, latency in zip(
        models, choices, time_models(models, choices, compute.threads, seconds), strict=True
    ):
        graph = plain_graph(model)
        macs = count_macs(graph, (1, 3, *sample_pixels(model.card).shape[1:3]))
        size = len(model.content)
        costs.append(
            Cost(
                latency,
                macs,
                count_parameters(graph),
                size,
                choice.runtime,
                choice.precision,
                compute.threads,
                cpu_name(),
            )
        )
    return costs
