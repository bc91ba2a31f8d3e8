"""InsightFace's verification sets: a pickle of encoded images and booleans, read without running any of it."""

import io
import pickle
from typing import Any

from facekit.core.errors import FacekitError, first_line
from facekit.core.files import PathLike, read_bytes

MAX_BYTES = 4 << 30


class _Stored:
    """Stands in for NumPy's constructors, and only keeps the bytes that they were to be given."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: Any) -> None:
        self.parts = (*self.parts[:1], *state) if isinstance(state, tuple) else ()

    def content(self) -> bytes:
        return [part for part in self.parts if isinstance(part, bytes)][-1]

    def item_type(self) -> str:
        name = next(part for part in self.parts if isinstance(part, _Stored)).parts[0]
        return name.decode() if isinstance(name, bytes) else name


class _DataUnpickler(pickle._Unpickler):
    """The one written in Python: that in C allocates gigabytes for one damaged index."""

    # A bytearray would be allocated at whatever length the file claims, before any of it is read.
    dispatch = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]}

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
            "scalar",
        ):
            return _Stored
        if (module, name) == ("_codecs", "encode"):
            # How Python 3 writes bytes at protocol 2.
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it names code ({module}.{name}), which facekit never runs")


def _bytes(value: Any) -> bytes:
    if isinstance(value, _Stored) and value.item_type() in ("u1", "b1"):
        return value.content()
    if not isinstance(value, bytes):
        raise ValueError("it holds something other than encoded images and booleans")
    return value


def _truth(value: Any) -> bool:
    return bool(value) if value in (0, 1) else any(_bytes(value))


def read_bin(path: PathLike) -> tuple[list[bytes], list[bool]]:
    content = read_bytes(path, MAX_BYTES)
    try:
        images, truths = _DataUnpickler(io.BytesIO(content), encoding="bytes").load()
        same = [_truth(value) for value in (_bytes(truths) if isinstance(truths, _Stored) else truths)]
        if len(images) != 2 * len(same):
            raise ValueError(f"it has {len(images)} images for {len(same)} pairs")
        return [_bytes(image) for image in images], same
    except Exception as error:  # Unpickling damaged data can raise anything.
        raise FacekitError(f"{path}: not a verification set: {first_line(error)}") from error
