import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from facekit.core.errors import FacekitError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it has been written whole."""
    target = Path(path)
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if durable:
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        raise FacekitError(f"{target}: cannot write: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_bytes(path: PathLike, content: bytes, durable: bool = True) -> None:
    with atomic_path(path, durable) as temporary:
        temporary.write_bytes(content)


def read_bytes(path: PathLike, limit: int) -> bytes:
    try:
        if (size := os.path.getsize(path)) > limit:
            raise FacekitError(f"{path}: {size:,} bytes is over the limit of {limit:,}")
        return Path(path).read_bytes()
    except OSError as error:
        raise FacekitError(f"{path}: {error.strerror or error}") from error


def check_writable(path: PathLike) -> None:
    """Fail before a long job, not after it."""
    if Path(path).is_dir():
        raise FacekitError(f"{path}: is a folder; give a file name")
    folder = next(parent for parent in Path(path).absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise FacekitError(f"{path}: cannot write in {folder}")


def claim_folder(folder: Path, marker: str, content: bytes, command: str) -> None:
    """Take an empty folder, or one that the same command filled before in the same way."""
    if (folder / marker).exists():
        if (folder / marker).read_bytes() != content:
            raise FacekitError(f"{folder}: was filled with other settings; choose an empty folder")
    # A killed run may have left a hidden temporary file.
    elif any(folder.glob("[!.]*")):
        raise FacekitError(f"{folder}: holds files that `facekit {command}` did not write; choose an empty folder")
    write_bytes(folder / marker, content)


def check_model_target(out: PathLike, source: PathLike) -> None:
    if Path(out).suffix.lower() != ".onnx":
        raise FacekitError(f"{out}: the output's name must end in .onnx")
    if Path(out).resolve() == Path(source).resolve():
        raise FacekitError(f"{out}: is the input itself; give the output another name")
    check_writable(out)
