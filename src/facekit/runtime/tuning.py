"""Choosing a runtime, a precision and rewrites by measuring them, and remembering the choice."""

import importlib.util
import json
import os
import time
from dataclasses import astuple
from functools import partial

import numpy as np

from facekit.core.cache import cpu_identity
from facekit.core.errors import FacekitError
from facekit.runtime.model_file import ModelFile
from facekit.runtime.samples import DETECTOR_SIZE, sample_pixels
from facekit.runtime.sessions.base import Choice, Session
from facekit.runtime.sessions.table import TABLE, open_session, session_class
from facekit.runtime.timing import Clock, cores_are_free, fastest

# A detector meets several sizes in each photo, and changing size slows some runtimes more than others.
SEARCH_SIZES = [DETECTOR_SIZE, (160, 224), (96, 96), (256, 256), (128, 96)]
SECONDS = 0.12


def choose(
    model: ModelFile, threads: int, runtime: str | None = None, precision: str | None = None, again: bool = False
) -> Choice:
    """The fastest choice that keeps the model's outputs, within what the caller has fixed. `again` measures anew."""
    if precision == "int8" and not model.card.quantised:
        raise FacekitError(f"{model.source}: is not quantised; make an int8 file with `facekit export --int8`")
    # A model that is only in memory has no place in the cache, and a job asks about it several times.
    if again or (threads, runtime, precision) not in model.choices:
        runtimes = [runtime] if runtime else list(TABLE)
        stored = _stored(model, threads, runtimes, precision, again)
        # A GPU or its libraries may be gone. Its choice stays in the cache for when they are back.
        while len(runtimes) > 1 and not _works(broken := _parse(stored).runtime):
            runtimes.remove(broken)
            stored = _stored(model, threads, runtimes, precision, again)
        model.choices[threads, runtime, precision] = stored
    choice = _parse(model.choices[threads, runtime, precision])
    session_class(choice.runtime).precisions()
    return choice


def _stored(model: ModelFile, threads: int, runtimes: list[str], precision: str | None, again: bool) -> bytes:
    key = ("choice", cpu_identity(), _installed_runtimes(), threads, runtimes, precision)
    measured = False

    def measure() -> bytes:
        nonlocal measured
        measured = True
        choice, settled = _measure(model, threads, runtimes, precision)
        return json.dumps({"choice": astuple(choice), "settled": settled}).encode()

    stored = model.derived(key, measure, again)
    if not (measured or json.loads(stored)["settled"]) and cores_are_free(threads):
        return model.derived(key, measure, True)
    return stored


def _parse(stored: bytes) -> Choice:
    runtime, precision, rewrites = json.loads(stored)["choice"]
    return Choice(runtime, precision, tuple(rewrites))


def _works(runtime: str) -> bool:
    try:
        return bool(session_class(runtime).precisions())
    except FacekitError:
        return False


def _installed_runtimes() -> list[object]:
    """Changes when a runtime is installed again, and imports none."""
    specs = [importlib.util.find_spec(package) for package, _ in TABLE.values()]
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible_gpus, *((spec.origin, os.path.getmtime(spec.origin)) for spec in specs if spec and spec.origin)]


def _measure(model: ModelFile, threads: int, runtimes: list[str], precision: str | None) -> tuple[Choice, bool]:
    """The choice, and whether it is settled. One that is not is measured again when the machine is next idle."""
    from facekit.runtime.candidates import sound_sessions

    # The losers' compiled forms would only fill the cache.
    trial = ModelFile(model.content, model.source, cacheable=False)
    idle = cores_are_free(threads)
    sessions = sound_sessions(trial, threads if idle else 1, runtimes, precision)
    if len(sessions) == 1:
        return sessions[0].choice, True
    if idle:
        choice = _race(sessions, time.perf_counter)
        if cores_are_free(threads):
            return choice, True
        sessions = [open_session(trial, session.choice, 1) for session in sessions]
    # With other work on the cores, elapsed time says who was lucky. The CPU time of one thread hardly changes.
    return _race(sessions, time.process_time), False


def _race(sessions: list[Session], clock: Clock) -> Choice:
    card = sessions[0].model.card
    feeds = [sample_pixels(card, 1, size) for size in ([card.input_size] if card.input_size else SEARCH_SIZES)]
    return sessions[fastest([partial(_run_all, session, feeds) for session in sessions], SECONDS, clock)].choice


def _run_all(session: Session, feeds: list[np.ndarray]) -> None:
    for pixels in feeds:
        session.run(pixels)
