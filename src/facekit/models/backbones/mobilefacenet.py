from collections.abc import Sequence

from torch import Tensor, nn

# The width inside the block that opens each stage, inside the others, and between blocks.
STAGES = ((128, 128, 64), (256, 256, 128), (512, 256, 128))


def _unit(
    inputs: int,
    outputs: int,
    kernel: int | tuple[int, int] = 1,
    stride: int = 1,
    groups: int = 1,
    linear: bool = False,
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, int(kernel == 3), groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([] if linear else [nn.PReLU(outputs)]))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.expand = _unit(inputs, hidden)
        self.depthwise = _unit(hidden, hidden, 3, stride, groups=hidden)
        self.project = _unit(hidden, outputs, linear=True)
        self.residual = stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.depthwise(self.expand(x)))
        return x + y if self.residual else y


class MobileFaceNet(nn.Module):
    """By default the paper's. `width` scales every layer, and `stream` only those between blocks.

    `blocks` counts the residual blocks at each of the four resolutions; a first count of 1 means one convolution.
    """

    def __init__(
        self,
        input_size: Sequence[int] = (112, 112),
        embedding_size: int = 128,
        width: float = 1.0,
        stream: int = 1,
        blocks: Sequence[int] = (1, 4, 6, 2),
    ) -> None:
        super().__init__()
        narrow, wide = round(64 * width), round(512 * width)
        channels = narrow * stream
        self.stem = _unit(3, channels, 3, 2)
        self.stem_depthwise = (
            _unit(channels, channels, 3, groups=narrow)
            if blocks[0] == 1
            else nn.Sequential(*(Bottleneck(channels, 2 * narrow, channels) for _ in range(blocks[0])))
        )
        self.blocks = nn.Sequential()
        for widths, repeats in zip(STAGES, blocks[1:], strict=True):
            opening, hidden, outputs = (round(x * width) for x in widths)
            self.blocks.append(Bottleneck(channels, opening, outputs * stream, stride=2))
            channels = outputs * stream
            self.blocks.extend(nn.Sequential(*(Bottleneck(channels, hidden, channels) for _ in range(repeats))))
        self.widen = _unit(channels, wide)
        self.pool = _unit(wide, wide, (-(-input_size[0] // 16), -(-input_size[1] // 16)), groups=wide, linear=True)
        self.embed = _unit(wide, embedding_size, linear=True)

    def forward(self, images: Tensor) -> Tensor:
        features = self.widen(self.blocks(self.stem_depthwise(self.stem(images))))
        return self.embed(self.pool(features)).flatten(1)
