"""`facekit export --for`: the form of a model that another program's runtime runs fastest."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from facekit.core.cache import cpu_name
from facekit.core.errors import FacekitError, first_line
from facekit.core.parallel import usable_cores
from facekit.runtime.agreement import EXACT, agreement
from facekit.runtime.conventions import Convention
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_run import runner
from facekit.runtime.onnx_shapes import image_input
from facekit.runtime.preprocessing import plain_graph
from facekit.runtime.rewrites.table import REWRITES, apply_rewrites
from facekit.runtime.samples import sample_pixels
from facekit.runtime.targets import TARGETS
from facekit.runtime.timing import Job, cores_are_free, fastest, median_milliseconds

SECONDS = 0.5
# A runtime may compute in bf16 by default. In int8, the least change tips some values over to their next level.
MIN_IN_TARGET, MIN_IN_INT8 = 0.995, 0.98


@dataclass(frozen=True)
class Optimised:
    model: ModelFile
    target: str
    rewrites: tuple[str, ...]
    # With no rewrite, and as it is now. The first is None if the runtime cannot run that form.
    before_ms: float | None
    after_ms: float
    threads: int

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"} | {"cpu": cpu_name()}

    def __str__(self) -> str:
        where = f"In {self.target} on {self.threads} thread{'s' * (self.threads > 1)} of {cpu_name()}"
        if not self.rewrites:
            return f"{where}, it takes {self.after_ms:.2f} ms, and no rewrite makes it faster."
        gain = f", {self.before_ms / self.after_ms:.2f}x as fast as without" if self.before_ms else ""
        return f"{where}, it takes {self.after_ms:.2f} ms with rewrites ({', '.join(self.rewrites)}){gain}."


def optimise(model: ModelFile, target: str, threads: int | None = None) -> Optimised:
    """Try every combination of rewrites, since one may pay only after another."""
    # On a busy machine, only the CPU time of one thread can be trusted.
    idle = cores_are_free(threads or usable_cores())
    threads, clock = (threads, time.perf_counter) if idle else (1, time.process_time)
    jobs = dict(_sound_forms(model, target, threads))
    best = list(jobs)[fastest(list(jobs.values()), SECONDS, clock)]
    timed = [names for names in jobs if names in ((), best)]
    times = dict(zip(timed, median_milliseconds([jobs[names] for names in timed], SECONDS, clock=clock), strict=True))
    result = ModelFile.in_memory(_form(model, best)[1], model.card)
    if result.fingerprint != model.fingerprint:
        card = replace(model.card, lineage=(*model.card.lineage, model.fingerprint))
        result = ModelFile.in_memory(result.parse(), card)
    return Optimised(result, target, best, times.get(()), times[best], threads or usable_cores())


def _form(model: ModelFile, names: tuple[str, ...]) -> tuple[tuple[str, ...], onnx.ModelProto]:
    graph = plain_graph(model, int8=True)
    return apply_rewrites(graph, names), graph


def _sound_forms(model: ModelFile, target: str, threads: int | None) -> Iterator[tuple[tuple[str, ...], Job]]:
    """Those that keep the outputs, as written and in the target. Plainer ones come first."""
    images = Convention.of(model.card).apply(sample_pixels(model.card))
    try:
        image_input(model.parse())
        expected, applicable = runner(model.parse())(images), _form(model, tuple(REWRITES))[0]
    except ValueError as error:
        raise FacekitError(f"{model.source}: cannot be rewritten: {error}") from error
    as_written, in_target = (MIN_IN_INT8, MIN_IN_INT8) if model.card.quantised else (EXACT, MIN_IN_TARGET)
    found, failure = False, "it gives other outputs there"
    for names in (x for count in range(len(applicable) + 1) for x in itertools.combinations(applicable, count)):
        applied, graph = _form(model, names)
        if applied != names:
            continue
        try:
            forward = TARGETS[target](graph.SerializeToString(), [x.name for x in graph.graph.output], threads)
            outputs = [np.reshape(x, y.shape) for x, y in zip(forward(images), expected, strict=True)]
            sound = agreement(expected, outputs) >= in_target
            sound = sound and agreement(expected, runner(graph)(images)) >= as_written
        except Exception as error:  # Each runtime has exceptions of its own, and may lack an operator.
            failure = first_line(error)
            continue
        if sound:
            found = True
            yield names, partial(forward, images)
    if not found:
        raise FacekitError(f"{model.source}: {target} cannot run it: {failure}")
