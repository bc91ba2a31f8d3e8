"""Choosing a runtime and a precision by measuring them."""

import functools
import importlib.util
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from facekit.core.cache import cpu_identity
from facekit.core.card import ModelCard
from facekit.core.errors import FacekitError, first_line
from facekit.runtime.agreement import agreement
from facekit.runtime.model_file import ModelFile
from facekit.runtime.samples import DETECTOR_SIZE, sample_pixels
from facekit.runtime.sessions.base import Choice, Session, open_session

SEARCH_SIZES = [DETECTOR_SIZE, (160, 224), (96, 96), (256, 256), (128, 96)]
# The least cosine between bf16's outputs and fp32's.
MIN_AGREEMENT = 0.999


def median_milliseconds(jobs: Sequence[Callable[[], object]], seconds: float, rounds: int = 5) -> list[float]:
    """Each job's median in its best round. They take turns, about `seconds` each, so busy spells hit all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, medians in zip(jobs, times, strict=True):
            job()
            end, samples = time.perf_counter() + seconds / rounds, list[float]()
            while (start := time.perf_counter()) < end or not samples:
                job()
                samples.append(time.perf_counter() - start)
            medians.append(statistics.median(samples))
    return [1000 * min(medians) for medians in times]


def choose(model: ModelFile, threads: int, runtime: str | None = None, precision: str | None = None) -> Choice:
    """The fastest choice that keeps the model's outputs, within what the caller has fixed."""
    if precision == "int8" and not model.card.quantised:
        raise FacekitError(f"{model.source}: is not quantised; make an int8 file with `facekit export --int8`")
    key = ("choice", cpu_identity(), _installed_runtimes(), threads, runtime, precision)
    # A model that is only in memory has no place in the cache, and a job asks about it several times.
    if (asked := (threads, runtime, precision)) not in model.choices:
        model.choices[asked] = model.derived(key, lambda: _measure(model, *asked))
    return Choice(*json.loads(model.choices[asked]))


def _installed_runtimes() -> list[object]:
    """Changes when a runtime is installed again, and imports neither."""
    specs = [importlib.util.find_spec(name) for name in ("openvino", "onnxruntime")]
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        visible_gpus,
        *((spec.origin, os.path.getmtime(spec.origin)) for spec in specs if spec and spec.origin),
    ]


def _candidates(card: ModelCard, runtime: str | None, precision: str | None) -> list[Choice]:
    from facekit.runtime.sessions.onnxruntime import has_cuda
    from facekit.runtime.sessions.openvino import has_bfloat16

    choices = [Choice("openvino", "fp32"), Choice("onnxruntime", "fp32")]
    choices += [Choice("cuda", "fp32")] if runtime == "cuda" or has_cuda() else []
    choices += [Choice("openvino", "bf16")] if has_bfloat16() else []
    choices += [Choice("openvino", "int8"), Choice("onnxruntime", "int8")] if card.quantised else []
    if allowed := [c for c in choices if runtime in (None, c.runtime) and precision in (None, c.precision)]:
        return allowed
    raise FacekitError(f"{runtime or 'this machine'} cannot run {precision} here")


def _measure(model: ModelFile, threads: int, runtime: str | None, precision: str | None) -> bytes:
    # The losers' compiled forms would only fill the cache.
    trial = ModelFile(model.content, model.source, cacheable=False)
    pixels = sample_pixels(model.card, 8 if model.card.input_size else 1)
    sessions: dict[Choice, Session] = {}
    reference, failure = None, ""
    for choice in _candidates(model.card, runtime, precision):
        try:
            session = open_session(trial, choice, threads)
            outputs = [output.reshape(len(pixels), -1) for output in session.run(pixels)]
        except Exception as error:  # Each runtime has exceptions of its own, and may lack an operator.
            failure = first_line(error)
            continue
        reference = reference or outputs
        # An int8 file's accuracy was measured on real faces when it was made.
        if choice.precision != "bf16" or agreement(reference, outputs) >= MIN_AGREEMENT:
            sessions[choice] = session
    if not sessions:
        raise FacekitError(f"{model.source}: cannot be run: {failure}")
    # A detector meets a new shape in almost every call, which slows some runtimes more than others.
    sizes = [model.card.input_size] if model.card.input_size else SEARCH_SIZES
    feeds = [np.ascontiguousarray(pixels[:1, :height, :width]) for height, width in sizes]
    jobs = [functools.partial(_run_all, session, feeds) for session in sessions.values()]
    times = median_milliseconds(jobs, seconds=0.1, rounds=3) if len(jobs) > 1 else [0.0]
    fastest = list(sessions)[int(np.argmin(times))]
    return json.dumps([fastest.runtime, fastest.precision]).encode()


def _run_all(session: Session, feeds: list[np.ndarray]) -> None:
    for pixels in feeds:
        session.run(pixels)
