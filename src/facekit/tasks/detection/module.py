"""The Lightning module that trains a detector."""

from typing import Any

import torch
from torch import Tensor

from facekit.evaluation.detection import average_precision, landmark_error
from facekit.network import Network
from facekit.tasks.detection.loss import detection_loss
from facekit.tasks.detection.predictions import Predictions
from facekit.tasks.detection.probe import found_and_marked
from facekit.tasks.detection.scene_crops import SceneCrops, collate
from facekit.training.module import Recipe, TaskModule


class DetectionModule(TaskModule):
    """Batches are (windows, faces), as `collate` makes them. Its accuracy is average precision on fixed windows."""

    collate = staticmethod(collate)

    def __init__(self, network: Network, recipe: Recipe, data: SceneCrops | None, validation: SceneCrops) -> None:
        super().__init__(network, recipe, data)
        self.validation = validation
        self._scored: list[Any] = []

    def predict(self, windows: Tensor) -> Predictions:
        return Predictions.decode(self(windows), str(self._network.card.family), windows.shape[1:3])

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        predicted = self.predict(batch[0])
        with torch.autocast(self.device.type, enabled=False):
            return detection_loss(predicted, batch[1])

    def val_dataloader(self) -> Any:
        return self.recipe.loading.validation(self.validation, collate)

    def validation_step(self, batch: tuple[Tensor, Tensor], _: int) -> None:
        self._scored += found_and_marked(self.predict(batch[0]), batch[1])

    def on_validation_epoch_end(self) -> None:
        # DDP deals the windows out in turn, and repeats the first few to even out its processes.
        ranks, rank = self.trainer.world_size, self.global_rank
        own, self._scored = self._scored[: len(range(rank, len(self.validation), ranks))], []
        found, marked = zip(*self.from_all_processes(own), strict=True)
        self.log("val/accuracy", average_precision(found, marked), prog_bar=True, sync_dist=True)
        self.log("val/landmark_error", landmark_error(found, marked) or 0.0, sync_dist=True)
