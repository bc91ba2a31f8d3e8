import math
from dataclasses import dataclass

import torch
from torch import Tensor


def angles_of(cosines: Tensor) -> Tensor:
    # The arc cosine's gradient is infinite at both ends.
    return cosines.clamp(-1 + 1e-7, 1 - 1e-7).acos()


@dataclass(frozen=True)
class Combined:
    """cos(m1 * theta + m2) - m3"""

    m1: float = 1.0
    m2: float = 0.3
    m3: float = 0.2

    def __call__(self, cosines: Tensor, norms: Tensor) -> Tensor:
        angles = self.m1 * angles_of(cosines) + self.m2
        # Past pi the cosine would rise again, so each half turn is mirrored to go on falling, as in SphereFace.
        half_turns = torch.floor(angles.detach() / math.pi)
        return (angles - half_turns * math.pi).cos() - 2 * half_turns - self.m3
