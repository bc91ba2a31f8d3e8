"""Reading and writing files so that nothing of the user's is lost or shown to others."""

import os
import re
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from facekit.core.errors import FacekitError
from facekit.core.sources import shown

PathLike = str | os.PathLike[str]

_HEAD_BYTES = 4096


@dataclass(frozen=True)
class FileKind:
    """A kind of output. It may only take the place of a file that starts as its own kind does."""

    noun: str
    start: bytes  # A regular expression.
    suffix: str = ""

    def describes(self, head: bytes) -> bool:
        return re.match(self.start, head, re.DOTALL) is not None


# ONNX has no magic number: a model starts with its IR version and the tag of a later field.
MODEL = FileKind("an ONNX model", rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a]", ".onnx")
CHECKPOINT = FileKind("a checkpoint", rb"PK\x03\x04.{26}[^/]*/data\.pkl")
EMBEDDINGS = FileKind("a file from `facekit embed`", rb"PK\x03\x04.{26}paths\.npy", ".npz")
PROFILE = FileKind("a latency profile", rb'\{(?=.*"device":)(?=.*"layers":)')
REPORT = FileKind("a facekit report", rb"<!doctype html>.*\"default-src 'none'; img-src data:")
COMPARISON = FileKind("a facekit report's figures", rb'\{\s*"parent":\s*\{')
GALLERY = FileKind("a gallery", rb"SQLite format 3\0.{52}fkit")


def check_output(path: PathLike, kind: FileKind, *inputs: PathLike | None) -> None:
    """Call before any work, for each file that a command will write. Changes nothing.

    Refuses an input under any of its names, an existing file of another kind, and what cannot be written.
    """
    if any(given and is_same_file(path, given) for given in inputs):
        raise FacekitError(f"{path}: is the input itself; give the output another name")
    check_writable(path)
    if (head := read_head(path)) and not kind.describes(head):
        found = f"{GALLERY.noun}, not" if GALLERY.describes(head) else "not"
        raise FacekitError(f"{path}: exists and is {found} {kind.noun}; give the output another name")
    if not os.fspath(path).lower().endswith(kind.suffix):
        raise FacekitError(f"{path}: the output's name must end in {kind.suffix}")


def check_writable(path: PathLike) -> None:
    """For a file that is meant to be rewritten in place. Fails before a long job, not after it."""
    _replaceable(path)
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise FacekitError(f"{path}: cannot write in {folder}")


def is_same_file(first: PathLike, second: PathLike) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


@contextmanager
def atomic_path(path: PathLike, durable: bool = True, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, or the file that it links to, once it has been written whole.

    A replaced file keeps its mode. `private` is for faces and embeddings: it keeps other users out of the file, and
    out of the folders that are made for it.
    """
    earlier = _replaceable(path)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        _make_folder(target.parent, 0o700 if private else 0o777)
        temporary.touch(0o600 if private or earlier else 0o666, exist_ok=False)
        yield temporary
        if durable:
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
        if earlier:
            # Some file systems have no owners or modes, and only root may give a file away.
            with suppress(OSError, AttributeError):
                os.chown(temporary, -1 if os.geteuid() else earlier.st_uid, earlier.st_gid)
            with suppress(OSError):
                temporary.chmod(_private_mode(earlier) if private else stat.S_IMODE(earlier.st_mode))
        temporary.replace(target)
    except BrokenPipeError:
        # The caller's own output was closed, which is no fault of this file.
        raise
    except OSError as error:
        raise FacekitError(f"{path}: cannot write: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def remove_temporaries(folder: Path) -> None:
    """What `atomic_path` left behind under kill -9. Only for a folder in which nobody else is writing."""
    for current, _, names in os.walk(folder):
        for name in names:
            if re.fullmatch(r"\.[0-9a-f]{32}(\.\w+)?", name):
                os.unlink(os.path.join(current, name))


def write_bytes(path: PathLike, content: bytes, durable: bool = True, private: bool = False) -> None:
    with atomic_path(path, durable, private) as temporary:
        temporary.write_bytes(content)


def read_bytes(path: PathLike, limit: int) -> bytes:
    try:
        if (size := os.path.getsize(path)) > limit:
            raise FacekitError(f"{path}: {size:,} bytes is over the limit of {limit:,}")
        return Path(path).read_bytes()
    except OSError as error:
        raise FacekitError(f"{shown(str(path))}: {error.strerror or error}") from None


def read_head(path: PathLike) -> bytes:
    """Enough of a file to tell its kind; nothing if it does not exist."""
    try:
        with open(path, "rb") as file:
            return file.read(_HEAD_BYTES)
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise FacekitError(f"{path}: {error.strerror}") from error


def claim_folder(folder: Path, marker: str, content: bytes, command: str) -> None:
    """Take an empty folder, or one that the same command filled before in the same way, and make it private."""
    if (folder / marker).exists():
        if (folder / marker).read_bytes() != content:
            raise FacekitError(f"{folder}: was filled with other settings; choose an empty folder")
    # A killed run may have left a hidden temporary file.
    elif any(folder.glob("[!.]*")):
        raise FacekitError(f"{folder}: holds files that `facekit {command}` did not write; choose an empty folder")
    write_bytes(folder / marker, content, private=True)
    with suppress(OSError):
        folder.chmod(_private_mode(folder.stat()))


def _replaceable(path: PathLike) -> os.stat_result | None:
    """The status of the file that a write would replace, if there is one."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise FacekitError(f"{path}: cannot write: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise FacekitError(f"{path}: is a {'folder' if os.path.isdir(path) else 'device or pipe'}; give a file name")
    # Renaming over a file ignores its mode, and so does root.
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise FacekitError(f"{path}: is read-only, so it was left as it is")
    return status


def _private_mode(status: os.stat_result) -> int:
    """A mode that is open to all is the system's default. One that is open to a group alone was somebody's choice."""
    return stat.S_IMODE(status.st_mode) & (0o7700 if status.st_mode & 0o007 else 0o7770)


def _make_folder(folder: Path, mode: int) -> None:
    """`Path.mkdir` would give the mode to the last folder only."""
    if not folder.is_dir():
        _make_folder(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)
