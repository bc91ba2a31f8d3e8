"""The folder of a training run: what goes in it, and when it may be written to."""

import os
import shutil
from importlib.metadata import version
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from facekit.core.errors import FacekitError
from facekit.core.files import check_writable, write_bytes
from facekit.jobs.compress import Target

MARKER = ".facekit-run"
LAST = "checkpoints/last.ckpt"
FOLDERS = ("checkpoints", "finetune", "tensorboard")
FILES = (
    *("config.yaml", "metrics.json", "metrics.csv", "report.html", "report.json"),
    *(f"{stem}.{suffix}" for stem in ("model", "dense", "tuned") for suffix in ("onnx", "ckpt")),
)


def target(out: Path, stem: str, name: str) -> Target:
    return Target(name, out / f"{stem}.onnx", out / f"{stem}.ckpt", out / "report.html")


def checkpoint_to_resume(out: Path, resume: str | None) -> str | None:
    if resume == "auto":
        return str(out / LAST) if (out / LAST).exists() else None
    return resume


def check_free(out: Path, resume: str | None) -> None:
    """A run replaces only the files of the run that it resumes, or of one that ended before its first checkpoint."""
    check_writable(out / "config.yaml")
    present = [name for name in (*FILES, *FOLDERS) if os.path.lexists(out / name)]
    # Folders from before there was a marker are known by their checkpoint.
    if present and not (out / MARKER).exists() and not (out / LAST).exists():
        raise FacekitError(f"{out}: has a {present[0]} that this run would replace; choose another `out`")
    resumes_it = resume and Path(resume).resolve().is_relative_to(out.resolve())
    if not resumes_it and any((out / name).exists() for name in (LAST, "model.onnx", "model.ckpt")):
        raise FacekitError(f"{out}: holds another run; choose another `out`, or set resume=auto to go on with it")


def begin(out: Path, config: DictConfig) -> None:
    """The first write, once nothing is left that could refuse the run."""
    write_bytes(out / MARKER, b"")
    versions = ", ".join(f"{name} {version(name)}" for name in ("facekit", "torch", "pytorch-lightning"))
    write_bytes(out / "config.yaml", f"# {versions}\n{OmegaConf.to_yaml(config, resolve=True)}".encode())


def clear(out: Path) -> None:
    for name in FOLDERS:
        shutil.rmtree(out / name, ignore_errors=True)
    for name in FILES:
        (out / name).unlink(missing_ok=True)
