import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import cv2
import numpy as np

from facekit.core.errors import check_at_least, check_choice
from facekit.core.parallel import Once, usable_cores
from facekit.runtime.model_file import ModelFile
from facekit.runtime.sessions.base import PRECISIONS, Choice, Session
from facekit.runtime.sessions.table import RUNTIMES, open_session
from facekit.runtime.tuning import choose


@dataclass(frozen=True)
class Compute:
    """What a model may use. Runtime and precision left at None are chosen by measuring."""

    threads: int = field(default_factory=usable_cores)
    runtime: str | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        check_at_least("threads", self.threads, 1)
        check_choice("runtime", self.runtime or RUNTIMES[0], RUNTIMES)
        check_choice("precision", self.precision or PRECISIONS[0], PRECISIONS)

    def without_int8(self) -> Self:
        """For the other models in a job: int8 is a property of one recogniser's file."""
        return replace(self, precision=None) if self.precision == "int8" else self


class Engine:
    """A model on the runtime that suits it. One call gets all of the threads."""

    def __init__(self, model: ModelFile, compute: Compute, choice: Choice | None = None) -> None:
        self.model, self.compute = model, compute
        self.choice: Choice = choice or choose(model, compute.threads, compute.runtime, compute.precision)
        self._sessions: Once[bool, Session] = Once(partial(open_session, model, self.choice, compute.threads))
        self._shared = False

    def for_workers(self) -> Self:
        """The same model for as many callers at once as there are threads, each of which gets one."""
        twin = copy.copy(self)
        twin._shared = self.compute.threads > 1
        return twin

    def run(self, rgb: np.ndarray) -> list[np.ndarray]:
        """The outputs for uint8 RGB of shape [batch, height, width, 3]."""
        if self.model.card.colour == "BGR":
            rgb = cv2.cvtColor(rgb.reshape(-1, *rgb.shape[2:]), cv2.COLOR_RGB2BGR).reshape(rgb.shape)
        return self._sessions[self._shared].run(rgb)
