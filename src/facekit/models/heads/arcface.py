import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ArcFace:
    """cos(theta + margin), with the margin in radians."""

    margin: float = 0.5

    def __call__(self, cosines: Tensor, norms: Tensor) -> Tensor:
        # The floor keeps the gradient finite where an embedding equals its centre.
        sines = (1 - cosines.square()).clamp(min=1e-12).sqrt()
        turned = cosines * math.cos(self.margin) - sines * math.sin(self.margin)
        # Past pi - margin the cosine would rise again.
        return torch.where(cosines > -math.cos(self.margin), turned, cosines - self.margin * math.sin(self.margin))
