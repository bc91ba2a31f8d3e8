"""Every runtime, by the name that `--runtime` takes."""

import pkgutil

from facekit.runtime.model_file import ModelFile
from facekit.runtime.sessions.base import Choice, Session

# The package that each needs, and its class. That is named and not imported, since each package takes a tenth of a
# second to import and a cached choice needs only one.
TABLE = {
    "openvino": ("openvino", "facekit.runtime.sessions.openvino:OpenVinoSession"),
    "onnxruntime": ("onnxruntime", "facekit.runtime.sessions.onnxruntime:OnnxRuntimeSession"),
    "cuda": ("onnxruntime", "facekit.runtime.sessions.cuda:CudaSession"),
}
RUNTIMES = tuple(TABLE)


def session_class(runtime: str) -> type[Session]:
    return pkgutil.resolve_name(TABLE[runtime][1])


def open_session(model: ModelFile, choice: Choice, threads: int, shared: bool = False) -> Session:
    return session_class(choice.runtime)(model, choice, threads, shared)
