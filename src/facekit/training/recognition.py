"""The Lightning module that trains a recogniser."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from facekit.core.errors import FacekitError
from facekit.evaluation.protocols import Protocol
from facekit.evaluation.verification import Evaluation
from facekit.models.fast_cpu import FastCpuBackward
from facekit.network import RECORD_KEY, WEIGHT_PREFIX, Network
from facekit.pruning.probe import unit_embedding
from facekit.pruning.surgery import match_shapes

WARM_UP = 0.1


class RecognitionModule(pl.LightningModule):
    """Batches are (uint8 RGB crops, labels). Validation batches are (crops, their indices in `validation`)."""

    def __init__(
        self,
        network: Network,
        head: nn.Module,
        optimizer: Callable[..., torch.optim.Optimizer],
        validation: Protocol | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.backbone, self.head = network.module.train(), head
        self.make_optimizer, self.validation, self.classes = optimizer, validation, list(classes)
        self._network = network
        self._embedded: list[tuple[Tensor, Tensor]] = []

    @property
    def network(self) -> Network:
        """With the backbone as it is now: a cut replaces it."""
        return replace(self._network, module=self.backbone)

    def forward(self, crops: Tensor) -> Tensor:
        return self.backbone(self.network.inputs(crops))

    def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
        with FastCpuBackward():
            embeddings = self(batch[0])
        loss = self.head(embeddings, batch[1])
        if not math.isfinite(loss.item()):
            raise FacekitError(f"the loss is {loss.item()} at step {self.global_step}; lower optimizer.lr")
        self.log("train/loss", loss, prog_bar=True, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_start(self) -> None:
        # The weights are about to change.
        self.forget_threshold()

    def forget_threshold(self) -> None:
        self._network = replace(self._network, card=replace(self._network.card, calibration=None))

    def validation_step(self, batch: tuple[Tensor, Tensor], _: int) -> None:
        self._embedded.append((unit_embedding(self(batch[0])).cpu(), batch[1].cpu()))

    def on_validation_epoch_end(self) -> None:
        parts, self._embedded = self._embedded, []
        if self.validation is None or self.trainer.sanity_checking:
            return
        if self.trainer.world_size > 1:
            gathered: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(gathered, parts)
            parts = [part for rank in gathered for part in rank]
        embeddings = np.zeros((len(self.validation.images), parts[0][0].shape[1]), np.float32)
        for rows, indices in parts:
            embeddings[indices.numpy()] = rows.numpy()
        result = Evaluation(self._network.card.name, self.validation, embeddings)
        self.log("val/accuracy", result.accuracy, prog_bar=True, sync_dist=True)
        self.log("val/eer", result.scores.equal_error_rate(), sync_dist=True)
        self._network = replace(
            self._network, card=replace(self._network.card, calibration=result.calibrate_if_possible())
        )

    def configure_optimizers(self) -> Any:
        # Decay pulls BatchNorm's scales and PReLU's slopes to zero for no gain.
        matrices = [parameter for parameter in self.parameters() if parameter.ndim > 1]
        vectors = [parameter for parameter in self.parameters() if parameter.ndim <= 1]
        optimizer = self.make_optimizer([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}])
        total = max(self.trainer.estimated_stepping_batches, 1)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / max(WARM_UP * total, 1), 1) * max(1 - step / total, 0)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY], checkpoint["classes"] = self.network.record(), self.classes

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("classes") != self.classes:
            raise FacekitError("the checkpoint was trained on other people, so its class centres do not fit")
        match_shapes(self.backbone, {key.removeprefix(WEIGHT_PREFIX): x for key, x in checkpoint["state_dict"].items()})
