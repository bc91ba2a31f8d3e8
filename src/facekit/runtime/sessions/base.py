import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from facekit.runtime.model_file import ModelFile

PRECISIONS = ("fp32", "bf16", "int8")
Run = Callable[[np.ndarray], list[np.ndarray]]


@dataclass(frozen=True)
class Choice:
    runtime: str
    precision: str
    # Names from `rewrites.table`.
    rewrites: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.runtime} {self.precision}"


class Session(ABC):
    """A loaded model that any thread may run. A runtime is a subclass, and an entry in `sessions.table`.

    With `shared`, each caller gets one thread and `threads` callers run at once; without, a call gets them all.
    """

    # The rewrites that are worth timing in this runtime.
    REWRITES: ClassVar[tuple[str, ...]] = ()

    def __init__(self, model: ModelFile, choice: Choice, threads: int, shared: bool) -> None:
        self.model, self.choice, self.threads, self.shared = model, choice, threads, shared
        self._run: Run | None = self.load()
        _open_sessions.add(self)

    @classmethod
    @abstractmethod
    def precisions(cls) -> tuple[str, ...]:
        """Those that work on this machine now. Raises FacekitError, saying what to do, if the runtime does not."""

    @abstractmethod
    def load(self) -> Run:
        """Load `graph()`. Only the function that is returned may hold the runtime's objects."""

    @abstractmethod
    def node_times(self, pixels: np.ndarray) -> dict[str, float]:
        """Milliseconds for each step of a run, by the runtime's own names for them."""

    def run(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The outputs for uint8 pixels of shape [batch, height, width, 3], in the model's colour order."""
        if self._run is None:
            self._run = self.load()
        return self._run(pixels)

    def graph(self) -> bytes:
        """The ONNX file to load: rewritten as chosen, with the preprocessing in front."""
        int8 = self.choice.precision == "int8"

        def build() -> bytes:
            # With a warm cache, the `onnx` package is never imported.
            from facekit.runtime.preprocessing import prepare_graph

            return prepare_graph(self.model, int8, self.choice.rewrites).SerializeToString()

        return self.model.derived(("runnable", int8, self.choice.rewrites), build)


def in_batches(run: Run, pixels: np.ndarray, size: int) -> list[np.ndarray]:
    if len(pixels) <= size:
        return run(pixels)
    results = [run(pixels[start : start + size]) for start in range(0, len(pixels), size)]
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def abandon(inherited: object) -> None:
    """Never free an object that came through a fork: it would wait for threads that only the parent has."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def at_fork(**actions: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**actions)


def _unload_all() -> None:
    for session in _open_sessions:
        abandon(session._run)
        session._run = None


_open_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
at_fork(after_in_child=_unload_all)
