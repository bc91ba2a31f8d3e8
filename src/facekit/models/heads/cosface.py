from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class CosFace:
    """cos(theta) - margin"""

    margin: float = 0.4

    def __call__(self, cosines: Tensor, norms: Tensor) -> Tensor:
        return cosines - self.margin
