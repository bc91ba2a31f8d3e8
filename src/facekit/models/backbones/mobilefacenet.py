from collections.abc import Sequence

from torch import Tensor, nn

# Expansion, width, repeats and stride of each stage.
STAGES = ((2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1))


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
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.expand = _unit(inputs, hidden)
        self.depthwise = _unit(hidden, hidden, 3, stride, groups=hidden)
        self.project = _unit(hidden, outputs, linear=True)
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.depthwise(self.expand(x)))
        return x + y if self.residual else y


class MobileFaceNet(nn.Module):
    def __init__(self, input_size: Sequence[int] = (112, 112), embedding_size: int = 128, width: float = 1.0) -> None:
        super().__init__()
        channels = round(64 * width)
        self.stem = _unit(3, channels, 3, 2)
        self.stem_depthwise = _unit(channels, channels, 3, groups=channels)
        self.blocks = nn.Sequential()
        for expansion, outputs, repeats, stride in STAGES:
            for repeat in range(repeats):
                self.blocks.append(Bottleneck(channels, round(outputs * width), expansion, 1 if repeat else stride))
                channels = round(outputs * width)
        wide = round(512 * width)
        self.widen = _unit(channels, wide)
        self.pool = _unit(wide, wide, (-(-input_size[0] // 16), -(-input_size[1] // 16)), groups=wide, linear=True)
        self.embed = _unit(wide, embedding_size, linear=True)

    def forward(self, images: Tensor) -> Tensor:
        features = self.widen(self.blocks(self.stem_depthwise(self.stem(images))))
        return self.embed(self.pool(features)).flatten(1)
