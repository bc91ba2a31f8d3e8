from collections.abc import Sequence

from torch import Tensor, nn

from facekit.core.errors import check_at_least
from facekit.models.window import Margins, set_margins

STRIDE = 32


def _unit(inputs: int, outputs: int, *geometry: int, groups: int = 1, linear: bool = False) -> nn.Sequential:
    """`geometry` is the kernel's size, and then its stride and padding."""
    convolution = nn.Conv2d(inputs, outputs, *geometry, groups=groups, bias=False)  # type: ignore[misc, arg-type]
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([] if linear else [nn.ReLU(inplace=True)]))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _dense_block(width: int) -> Residual:
    return Residual(_unit(width, width, 3, 1, 1), _unit(width, width, 1, linear=True))


def _separable_block(width: int) -> Residual:
    spatial = _unit(width, width, 3, 1, 1, groups=width, linear=True)
    return Residual(spatial, _unit(width, 2 * width, 1), _unit(2 * width, width, 1, linear=True))


class Compact(nn.Module):
    """A network that is cheap to train on a CPU, where large maps cost more time than their arithmetic suggests.

    It skips the crop's margins, strides by 4 at once, and widens its maps only once they are small. `blocks` counts the
    residual blocks at strides 8, 16 and 32.
    """

    def __init__(
        self,
        input_size: Sequence[int] = (112, 112),
        embedding_size: int = 128,
        width: float = 1.0,
        blocks: Sequence[int] = (1, 4, 1),
    ) -> None:
        super().__init__()
        check_at_least("the shorter side of backbone.input_size", min(input_size), STRIDE)
        first, second, third, fourth, wide = (round(x * width) for x in (32, 64, 128, 192, 512))
        # About six sevenths of each side, in whole cells of the last map.
        rows, columns = (max(side * 6 // 7 // STRIDE, 1) for side in input_size)
        above, beside = input_size[0] - rows * STRIDE, input_size[1] - columns * STRIDE
        self.stem = _unit(3, first, 6, 4, 1)
        set_margins(self.stem[0], Margins(top=above, left=beside // 2, right=beside - beside // 2))
        self.stages = nn.Sequential(
            nn.Sequential(_unit(first, second, 3, 2, 1), *(_dense_block(second) for _ in range(blocks[0]))),
            nn.Sequential(_unit(second, third, 3, 2, 1), *(_separable_block(third) for _ in range(blocks[1]))),
            nn.Sequential(_unit(third, fourth, 2, 2), *(_separable_block(fourth) for _ in range(blocks[2]))),
        )
        self.widen = _unit(fourth, wide, 1)
        self.pool = nn.Sequential(nn.Conv2d(wide, wide, (rows, columns), groups=wide, bias=False), nn.BatchNorm2d(wide))
        self.embed = _unit(wide, embedding_size, 1, linear=True)

    def forward(self, images: Tensor) -> Tensor:
        return self.embed(self.pool(self.widen(self.stages(self.stem(images))))).flatten(1)
