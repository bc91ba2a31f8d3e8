from collections.abc import Sequence

from torch import Tensor, nn

from facekit.core.errors import check_choice

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 14, 3), 100: (3, 13, 30, 3)}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.prelu = nn.PReLU(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, stride, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn3(self.conv2(self.prelu(self.bn2(self.conv1(self.bn1(x)))))) + self.downsample(x)


class IResNet(nn.Module):
    """The ResNet of the ArcFace paper, which most of InsightFace's recognisers are."""

    def __init__(self, input_size: Sequence[int] = (112, 112), embedding_size: int = 512, depth: int = 18) -> None:
        super().__init__()
        check_choice("backbone.depth", str(depth), tuple(map(str, BLOCKS)))
        self.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.prelu = nn.PReLU(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width, 2), *(Block(width, width, 1) for _ in range(count - 1)))
            for width, count in zip((64, 128, 256, 512), BLOCKS[depth], strict=True)
        )
        self.bn2 = nn.BatchNorm2d(512)
        self.fc = nn.Linear(512 * -(-input_size[0] // 16) * -(-input_size[1] // 16), embedding_size)
        self.features = nn.BatchNorm1d(embedding_size)

    def forward(self, images: Tensor) -> Tensor:
        x = self.prelu(self.bn1(self.conv1(images)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.features(self.fc(self.bn2(x).flatten(1)))
