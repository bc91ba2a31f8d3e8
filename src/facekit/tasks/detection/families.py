"""How each family that can be trained writes its scores and boxes, in torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from facekit.inference.detectors.scrfd import ANCHORS, Scrfd
from facekit.inference.detectors.yunet import YuNet


@dataclass(frozen=True)
class Family:
    # Predictions a cell.
    anchors: int
    # From each prediction's cell and its four box outputs to x1, y1, x2, y2, in strides.
    corners: Callable[[Tensor, Tensor], Tensor]
    # From the product of its score outputs to the score that inference reports.
    score: Callable[[Tensor], Tensor]
    # From which overlap the lesser of two boxes is dropped.
    overlap: float


def _from_distances(cells: Tensor, distances: Tensor) -> Tensor:
    return torch.cat([cells - distances[..., :2], cells + distances[..., 2:]], 2)


def _from_centre_and_log_size(cells: Tensor, values: Tensor) -> Tensor:
    centres, halves = cells + values[..., :2], values[..., 2:].clamp(max=8).exp() / 2
    return torch.cat([centres - halves, centres + halves], 2)


FAMILIES = {
    "yunet": Family(1, _from_centre_and_log_size, lambda product: (product + 1e-6).sqrt(), YuNet.overlap),
    "scrfd": Family(ANCHORS, _from_distances, lambda product: product, Scrfd.overlap),
}
