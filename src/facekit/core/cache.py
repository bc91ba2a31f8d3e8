"""Downloads, and results that depend only on a model and this machine. It holds no faces, and is safe to delete."""

import contextlib
import functools
import hashlib
import mmap
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from facekit.core.errors import FacekitError
from facekit.core.files import write_bytes

# Raise this when what is cached changes meaning.
LAYOUT = "4"
# An entry starts with the SHA-256 of the rest.
_CHECKSUM = 32


def cache_folder() -> Path:
    return Path(os.environ.get("FACEKIT_CACHE") or platformdirs.user_cache_dir("facekit"))


def cached(key: tuple[object, ...], make: Callable[[], bytes], refresh: bool = False) -> bytes:
    if not refresh and (entry := _open(key)):
        with entry:
            return entry[_CHECKSUM:]
    content = make()
    _store(key, content)
    return content


@contextlib.contextmanager
def mapped(key: tuple[object, ...], make: Callable[[], bytes]) -> Iterator[memoryview]:
    """Like `cached`, for large content that is read in the block and hardly ever after it.

    The view stays valid, but after the block it takes memory only for the parts that are read again.
    """
    if not (entry := _open(key)):
        _store(key, content := make())
        if not (entry := _open(key)):
            yield memoryview(bytearray(content))
            return
    yield memoryview(entry)[_CHECKSUM:]
    if hasattr(mmap, "MADV_DONTNEED"):
        entry.madvise(mmap.MADV_DONTNEED)


def _path(key: tuple[object, ...]) -> Path:
    return cache_folder() / hashlib.sha256(repr((LAYOUT, key)).encode()).hexdigest()


def _open(key: tuple[object, ...]) -> mmap.mmap | None:
    """An entry that is whole. Entries are replaced and never written in place, so a mapping cannot change."""
    with contextlib.suppress(OSError, ValueError), _path(key).open("rb") as file:
        checksum = file.read(_CHECKSUM)
        if hashlib.file_digest(file, "sha256").digest() == checksum:
            # Nothing writes to it, but OpenVINO shares only memory that could be written.
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return None


def _store(key: tuple[object, ...], content: bytes) -> None:
    # A cache that cannot be written only costs time.
    with contextlib.suppress(FacekitError):
        write_bytes(_path(key), hashlib.sha256(content).digest() + content, durable=False)


@functools.cache
def _cpu_facts() -> dict[str, str]:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as listing:
        pairs = (line.partition(":") for line in listing.read(8192).split("\n\n")[0].splitlines())
        return {name.strip(): value.strip() for name, _, value in pairs}
    return {}


def cpu_name() -> str:
    return _cpu_facts().get("model name") or platform.processor() or platform.machine()


def cpu_identity() -> str:
    """Virtual machines give one name to several generations of CPU, and OpenVINO can be told to use less of one."""
    limits = [os.environ.get(f"{prefix}_MAX_CPU_ISA") for prefix in ("ONEDNN", "DNNL")]
    return f"{cpu_name()} {_cpu_facts().get('flags', '')} {limits}"
