import math

import torch
from torch import Tensor, nn

from facekit.models.heads.combined import angles_of

EPSILON = 1e-3


class AdaFace(nn.Module):
    """A margin that follows each photo's quality, for which its embedding's length stands."""

    mean: Tensor
    std: Tensor

    def __init__(self, margin: float = 0.4, h: float = 0.333, momentum: float = 0.01) -> None:
        super().__init__()
        self.margin, self.h, self.momentum = margin, h, momentum
        self.register_buffer("mean", torch.tensor(20.0))
        self.register_buffer("std", torch.tensor(100.0))

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        if self.training and len(norms) > 1:
            for running, value in ((self.mean, norms.mean()), (self.std, norms.std())):
                # One overflow in float16 must not stay in the average for good.
                running.lerp_(value.where(value.isfinite(), running), self.momentum)
        quality = (self.h * (norms - self.mean) / (self.std + EPSILON)).clamp(-1, 1)
        angles = (angles_of(cosines) - self.margin * quality).clamp(EPSILON, math.pi - EPSILON)
        return angles.cos() - self.margin * (1 + quality)
