"""What pruning needs to know of a detector."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from facekit.core.scenes import Scene
from facekit.evaluation.detection import LEAST_SCORE, average_precision
from facekit.network import Network
from facekit.pruning.probe import Batch, Probe, evaluating
from facekit.tasks.detection.loss import box_sizes, detection_loss
from facekit.tasks.detection.predictions import Predictions
from facekit.tasks.detection.scene_crops import COUNTS, SceneCrops, collate

BATCH = 16
# What an error of a whole face's size weighs beside one of the score. Recognition hangs on the landmarks.
BOX_WEIGHT, LANDMARK_WEIGHT = 2.0, 3.0


def batches_of(crops: SceneCrops, draws: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    return [collate([crops[x] for x in draws[start : start + BATCH]]) for start in range(0, len(draws), BATCH)]


def found_and_marked(predicted: Predictions, faces: Tensor) -> list[tuple[np.ndarray, Scene]]:
    marked = [rows[rows[:, 2] > rows[:, 0]] for rows in faces.cpu().numpy()]
    scenes = [Scene.of("", rows[:, :4], rows[:, COUNTS] > 0, rows[:, COUNTS + 1 :]) for rows in marked]
    return list(zip(predicted.detections(LEAST_SCORE), scenes, strict=True))


def detector_probe(
    network: Network, batches: Sequence[Batch], stream: Callable[[], Iterator[Tensor]], validation: SceneCrops
) -> Probe:
    """Accuracy is average precision on fixed windows, which is quick enough to be measured for every layer."""
    windows = batches_of(validation, range(len(validation)))

    def decode(outputs: Sequence[Tensor]) -> Predictions:
        return Predictions.decode(outputs, str(network.card.family), (validation.side, validation.side))

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return detection_loss(decode(model(batch[0])), batch[1].to(batch[0].device))

    @torch.no_grad()
    def evaluate(model: nn.Module) -> float:
        with evaluating(model):
            pairs = [
                x for pixels, faces in windows for x in found_and_marked(decode(model(network.inputs(pixels))), faces)
            ]
        return average_precision(*zip(*pairs, strict=True))

    def signal(outputs: Sequence[Tensor], reference: Sequence[Tensor]) -> Tensor:
        """Scores everywhere; boxes and landmarks only where the reference sees a face, in units of its size."""
        found, wanted = decode(outputs), decode([x.detach() for x in reference])
        weights = (wanted.scores / box_sizes(wanted.boxes).clamp(min=8) * (wanted.scores > 0.15))[..., None]
        shapes = [
            weight * weights * (x - found.anchors.repeat(1, x.shape[2] // 2))
            for weight, x in ((BOX_WEIGHT, found.boxes), (LANDMARK_WEIGHT, found.landmarks))
        ]
        # The root makes a rise from 0.05 to 0.2 matter as much as one from 0.5 to 0.8.
        values = torch.cat([2 * (found.scores[..., None] + 0.05).sqrt(), *shapes], 2).flatten(1)
        # To about the size of an embedding's error, which recovery's other terms are set for.
        return values * (32 / validation.side)

    return Probe(batches, loss, evaluate, stream, signal, localised=True)
