"""A detector's outputs in pixels, for every cell and with gradients. Inference decodes only the cells that score."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from facekit.inference.detectors.base import suppress
from facekit.inference.detectors.single_shot import STRIDES
from facekit.tasks.detection.families import FAMILIES, Family

MAX_CANDIDATES = 400


@dataclass(frozen=True)
class Predictions:
    family: Family
    # [picture, prediction]: how well the box is expected to overlap a face.
    quality: Tensor
    boxes: Tensor
    landmarks: Tensor
    # [prediction, 2] and [prediction, 1]: where it is made, and at what stride.
    anchors: Tensor
    strides: Tensor

    @classmethod
    def decode(cls, outputs: Sequence[Tensor], name: str, size: Sequence[int]) -> "Predictions":
        """`name` is the family's, and `size` is the input's height and width."""
        family = FAMILIES[name]
        each = family.anchors
        grids = [_cells(size[0] // stride, size[1] // stride, outputs[0].device) for stride in STRIDES]
        cells = torch.cat(grids).repeat_interleave(each, 0)
        strides = torch.cat([x.new_full((len(x) * each, 1), stride) for x, stride in zip(grids, STRIDES, strict=True)])
        by_picture = [_by_picture(x.float(), len(grids[level % 3]), each) for level, x in enumerate(outputs)]
        *scores, shapes, points = (torch.cat(by_picture[start : start + 3], 1) for start in range(0, len(outputs), 3))
        quality = functools.reduce(torch.mul, scores)
        boxes, landmarks = family.corners(cells, shapes) * strides, (points + cells.repeat(1, 5)) * strides
        return cls(family, quality[..., 0], boxes, landmarks, cells * strides, strides)

    @property
    def scores(self) -> Tensor:
        """As inference reports them."""
        return self.family.score(self.quality)

    def detections(self, least: float) -> list[np.ndarray]:
        rows = torch.cat([self.boxes, self.scores[..., None], self.landmarks], 2).detach()
        surest = self.scores.topk(min(MAX_CANDIDATES, len(self.anchors))).indices
        candidates = rows.take_along_dim(surest[..., None], 1).cpu().numpy()
        return [suppress(x[x[:, 4] >= least], self.family.overlap) for x in candidates]


def _cells(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).to(device, torch.float32)


def _by_picture(output: Tensor, cells: int, each: int) -> Tensor:
    """[picture, prediction, value]. The published files were exported for one picture, and fold a batch away."""
    values = output.shape[-1]
    if output.ndim == 2:
        # SCRFD's put it between the cells and the anchors.
        output = output.reshape(cells, -1, each, values).transpose(0, 1)
    return output.reshape(-1, cells * each, values)
