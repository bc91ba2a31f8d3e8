"""Downloads, and results that depend only on a model and this machine. It holds no faces, and is safe to delete."""

import contextlib
import functools
import hashlib
import os
import platform
from collections.abc import Callable
from pathlib import Path

import platformdirs

from facekit.core.errors import FacekitError
from facekit.core.files import write_bytes

# Raise this when what is cached changes meaning.
LAYOUT = "3"


def cache_folder() -> Path:
    return Path(os.environ.get("FACEKIT_CACHE") or platformdirs.user_cache_dir("facekit"))


def cached(key: tuple[object, ...], make: Callable[[], bytes], refresh: bool = False) -> bytes:
    path = cache_folder() / hashlib.sha256(repr((LAYOUT, key)).encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if not refresh and hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    content = make()
    # A cache that cannot be written only costs time.
    with contextlib.suppress(FacekitError):
        write_bytes(path, hashlib.sha256(content).digest() + content, durable=False)
    return content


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
