import itertools
import math
from collections.abc import Sequence
from types import MappingProxyType

from torch import Tensor, nn
from torch.nn import functional

from facekit.core.card import DETECTION

# Class, objectness, box and landmarks: YuNet's outputs, so that inference decodes both alike.
OUTPUTS = (1, 1, 4, 10)


def _unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(_unit(width, width), nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + super().forward(x))


class SmallDetector(nn.Module):
    """A residual network with a feature pyramid. Its convolutions are dense, which CPUs run and train best."""

    card_facts = MappingProxyType({"task": DETECTION, "family": "yunet", "input_size": None, "alignment": None})

    def __init__(self, widths: Sequence[int] = (16, 32, 48, 64, 96), pyramid: int = 32) -> None:
        super().__init__()
        self.stem = nn.Sequential(_unit(3, widths[0], stride=2), _unit(widths[0], widths[1], stride=2))
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(inputs, outputs, stride=2), Residual(outputs))
            for inputs, outputs in itertools.pairwise(widths[1:])
        )
        self.laterals = nn.ModuleList(_unit(width, pyramid, kernel=1) for width in widths[2:])
        self.heads = nn.ModuleList()
        for _ in self.stages:
            last = nn.Conv2d(pyramid, sum(OUTPUTS), 3, padding=1)
            nn.init.normal_(last.weight, std=0.02)
            assert last.bias is not None
            # Few cells hold a face, and a face spans about three cells.
            last.bias.data[:] = last.bias.new_tensor([-2.5, -2.5, 0, 0, math.log(3), math.log(3), *[0] * 10])
            self.heads.append(nn.Sequential(_unit(pyramid, pyramid), last))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        x, maps = self.stem(images), []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            x = stage(x)
            maps.append(lateral(x))
        for level in (1, 0):
            maps[level] = maps[level] + functional.interpolate(maps[level + 1], scale_factor=2.0)
        levels = [head(x).flatten(2).mT.split(OUTPUTS, 2) for head, x in zip(self.heads, maps, strict=True)]
        return tuple(level[kind].sigmoid() if kind < 2 else level[kind] for kind in range(4) for level in levels)
