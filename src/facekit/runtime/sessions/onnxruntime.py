from typing import Any

import numpy as np
import onnxruntime

from facekit.core.errors import FacekitError
from facekit.runtime.model_file import ModelFile
from facekit.runtime.sessions.base import Session

CUDA = "CUDAExecutionProvider"


def has_cuda() -> bool:
    return CUDA in onnxruntime.get_available_providers()


def load(content: bytes, threads: int, cuda: bool = False, **settings: Any) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # A detector's idle threads would spin on the cores that the recogniser needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.items():
        setattr(options, name, value)
    # An exhaustive kernel search would run again for every new photo size.
    gpu = [(CUDA, {"cudnn_conv_algo_search": "HEURISTIC"})] if cuda and has_cuda() else []
    session = onnxruntime.InferenceSession(content, options, providers=[*gpu, "CPUExecutionProvider"])
    if cuda and CUDA not in session.get_providers():
        raise FacekitError("the cuda runtime needs onnxruntime-gpu in place of onnxruntime, and a working GPU")
    return session


class OnnxRuntimeSession(Session):
    def __init__(self, model: ModelFile, precision: str, threads: int, shared: bool, cuda: bool) -> None:
        super().__init__(model, precision, threads, shared)
        self._session = load(model.runnable(precision), 1 if shared else threads, cuda)
        self._input = self._session.get_inputs()[0].name

    def run(self, pixels: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {self._input: pixels})
