"""What the callbacks ask of the Lightning module that they run in, whether ours or a user's."""

from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn

from facekit.core.errors import FacekitError
from facekit.training.module import TaskModule


def backbone_of(module: pl.LightningModule, name: str) -> nn.Module:
    try:
        return module.get_submodule(name)
    except AttributeError as error:
        raise FacekitError(f"{type(module).__name__} has no `{name}`; give the callback backbone=ATTRIBUTE") from error


def model_inputs(module: pl.LightningModule, batch: Any) -> Tensor:
    """A user's batch is the backbone's input, or starts with it."""
    images = (batch if isinstance(batch, Tensor) else batch[0]).to(module.device)
    return module.network.inputs(images) if isinstance(module, TaskModule) else images
