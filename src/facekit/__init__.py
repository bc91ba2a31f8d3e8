"""Train, prune and run face models."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# These dependencies call home unless told not to before they are imported.
for _switch in (
    "ORT_DISABLE_TELEMETRY",
    "OPENVINO_TELEMETRY_OPTOUT",
    "NO_ALBUMENTATIONS_UPDATE",
    "HF_HUB_DISABLE_TELEMETRY",
    "MLFLOW_DISABLE_TELEMETRY",
):
    os.environ.setdefault(_switch, "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

if TYPE_CHECKING:
    from facekit.core.errors import FacekitError
    from facekit.core.face import Face
    from facekit.gallery.gallery import Gallery
    from facekit.inference.pipeline import Pipeline

__all__ = ["Face", "FacekitError", "Gallery", "Pipeline"]

_HOMES = {
    "Face": "core.face",
    "FacekitError": "core.errors",
    "Gallery": "gallery.gallery",
    "Pipeline": "inference.pipeline",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `facekit --help` loads no runtime.
    if name not in _HOMES:
        raise AttributeError(f"module 'facekit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"facekit.{_HOMES[name]}"), name)
