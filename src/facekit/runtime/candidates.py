"""The ways to run a model on this machine that keep its outputs."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from facekit.core.errors import FacekitError, first_line
from facekit.runtime.agreement import EXACT, agreement
from facekit.runtime.conventions import Convention
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_run import runner
from facekit.runtime.preprocessing import plain_graph
from facekit.runtime.rewrites.table import ROUGH_REWRITES, apply_rewrites
from facekit.runtime.samples import sample_pixels
from facekit.runtime.sessions.base import Choice, Session
from facekit.runtime.sessions.table import open_session, session_class

MIN_BF16_AGREEMENT = 0.999
# How many times the error of exact int8 arithmetic a runtime's int8 may have.
INT8_SLACK = 2


def sound_sessions(model: ModelFile, threads: int, runtimes: list[str], precision: str | None) -> list[Session]:
    """Plain forms come first. Raises FacekitError if there is none."""
    checker, sessions, failure = _Checker(model), [], ""
    for choice in sorted(_choices(model, runtimes, precision), key=lambda choice: len(choice.rewrites)):
        try:
            session = open_session(model, choice, threads)
            checker.check(session, asked_for=precision is not None)
            sessions.append(session)
        except Exception as error:  # Each runtime has exceptions of its own, and may lack an operator.
            failure = failure or first_line(error).removeprefix(f"{model.source}: ")
    if not sessions:
        raise FacekitError(f"{model.source}: cannot be run: {failure}")
    return sessions


def _choices(model: ModelFile, runtimes: list[str], precision: str | None) -> Iterator[Choice]:
    found = False
    for runtime in runtimes:
        kind = session_class(runtime)
        try:
            offered = [each for each in kind.precisions() if each != "int8" or model.card.quantised]
        except FacekitError:
            if len(runtimes) == 1:
                raise
            continue
        for each in offered if precision is None else {precision}.intersection(offered):
            found = True
            yield Choice(runtime, each)
            exact = tuple(name for name in kind.REWRITES if name not in ROUGH_REWRITES)
            if rewrites := _applicable(model, each == "int8", exact):
                yield Choice(runtime, each, rewrites)
            if each == "int8" and rewrites and (rough := _applicable(model, True, kind.REWRITES)) != rewrites:
                yield Choice(runtime, each, rough)
    if not found:
        raise FacekitError(f"{runtimes[0] if len(runtimes) == 1 else 'this machine'} cannot run {precision} here")


def _applicable(model: ModelFile, int8: bool, rewrites: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return apply_rewrites(plain_graph(model, int8), rewrites)
    except ValueError:  # A graph whose shapes cannot be had is still tried as it is.
        return ()


class _Checker:
    def __init__(self, model: ModelFile) -> None:
        self.model = model
        self.rgb = sample_pixels(model.card, 4 if model.card.input_size else 1)
        self.pixels = np.ascontiguousarray(self.rgb[..., ::-1]) if model.card.colour == "BGR" else self.rgb

    def check(self, session: Session, asked_for: bool) -> None:
        choice, outputs = session.choice, _pooled(session.run(self.pixels))
        if choice.precision == "int8":
            # What rounding costs was measured on real faces when the file was made. This is about the arithmetic.
            if 1 - agreement(self.floats, outputs) > INT8_SLACK * self.rounding_error + 1 - EXACT:
                raise ValueError(f"its int8 sums overflow in {choice.runtime} on this CPU; quantise it again")
        elif choice.rewrites or (choice.precision == "bf16" and not asked_for):
            least = MIN_BF16_AGREEMENT if choice.precision == "bf16" else EXACT
            if agreement(self.floats, outputs) < least:
                raise ValueError(f"{choice} changes its outputs")

    @cached_property
    def floats(self) -> list[np.ndarray]:
        return self._as_written(int8=False)

    @cached_property
    def rounding_error(self) -> float:
        return 1 - agreement(self.floats, self._as_written(int8=True))

    def _as_written(self, int8: bool) -> list[np.ndarray]:
        return _pooled(runner(plain_graph(self.model, int8))(Convention.of(self.model.card).apply(self.rgb)))


def _pooled(outputs: list[np.ndarray]) -> list[np.ndarray]:
    """Each output over all the pictures at once, since rounding is judged by its average."""
    return [output.reshape(1, -1) for output in outputs]
