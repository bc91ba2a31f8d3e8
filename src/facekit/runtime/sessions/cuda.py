import contextlib
import functools
import io
from typing import Any

import numpy as np
import onnxruntime

from facekit.core.errors import FacekitError, first_line
from facekit.runtime.sessions.onnxruntime import OnnxRuntimeSession

CUDA = "CUDAExecutionProvider"
_ONE_CONVOLUTION = """
<ir_version: 8, opset_import: ["" : 17]>
probe (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) <float[1, 1, 1, 1] w = {1}> { y = Conv(x, w) }
"""


class CudaSession(OnnxRuntimeSession):
    REWRITES = ()
    FACES_AT_ONCE = 256

    @classmethod
    def precisions(cls) -> tuple[str, ...]:
        if CUDA not in onnxruntime.get_available_providers():
            raise FacekitError("the cuda runtime needs onnxruntime-gpu; docs/runtimes.md says how to install it")
        if problem := _problem():
            raise FacekitError(f"onnxruntime-gpu is installed, but CUDA does not work: {problem}")
        return ("fp32",)

    @classmethod
    def providers(cls) -> list[Any]:
        # An exhaustive kernel search would run again for every new photo size.
        return [(CUDA, {"cudnn_conv_algo_search": "HEURISTIC"}), *super().providers()]

    @classmethod
    def open(cls, graph: bytes, threads: int, **settings: Any) -> onnxruntime.InferenceSession:
        _load_libraries()
        session = super().open(graph, threads, **settings)
        # Without its libraries, the provider is dropped with no more than a line in the log.
        if CUDA not in session.get_providers():
            raise FacekitError("the NVIDIA driver, CUDA or cuDNN could not be loaded")
        return session


@functools.cache
def _load_libraries() -> None:
    """pip puts CUDA and cuDNN where the system's loader does not look."""
    onnxruntime.set_default_logger_severity(4)
    # It prints its advice, and stdout may be JSON.
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()


@functools.cache
def _problem() -> str:
    """Why no convolution runs on the GPU. The package lists the provider even on a machine without one."""
    import onnx.parser

    try:
        session = CudaSession.open(onnx.parser.parse_model(_ONE_CONVOLUTION).SerializeToString(), 1)
        session.run(None, {"x": np.zeros((1, 1, 2, 2), np.float32)})
    except Exception as error:  # The runtime's exceptions share no base class.
        return first_line(error)
    return ""
