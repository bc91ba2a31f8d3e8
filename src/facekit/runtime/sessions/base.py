from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from facekit.runtime.model_file import ModelFile

RUNTIMES = ("openvino", "onnxruntime", "cuda")
PRECISIONS = ("fp32", "bf16", "int8")


@dataclass(frozen=True)
class Choice:
    runtime: str
    precision: str

    def __str__(self) -> str:
        return f"{self.runtime} {self.precision}"


class Session(ABC):
    """A loaded model that any thread may run.

    With `shared`, each caller gets one thread and `threads` callers run at once; without, a call gets them all.
    """

    def __init__(self, model: ModelFile, precision: str, threads: int, shared: bool) -> None:
        self.model, self.precision, self.threads, self.shared = model, precision, threads, shared

    @abstractmethod
    def run(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The outputs for uint8 pixels of shape [batch, height, width, 3], in the model's colour order."""


def open_session(model: ModelFile, choice: Choice, threads: int, shared: bool = False) -> Session:
    # Each runtime takes a tenth of a second to import, and only one is needed.
    if choice.runtime == "openvino":
        from facekit.runtime.sessions.openvino import OpenVinoSession

        return OpenVinoSession(model, choice.precision, threads, shared)
    from facekit.runtime.sessions.onnxruntime import OnnxRuntimeSession

    return OnnxRuntimeSession(model, choice.precision, threads, shared, cuda=choice.runtime == "cuda")
