from collections.abc import Sequence

from facenet_pytorch import InceptionResnetV1
from torch import nn

from facekit.core.errors import FacekitError, first_line


class InceptionResnet(InceptionResnetV1):
    """facenet-pytorch's network. `pretrained` is `vggface2` or `casia-webface`, which that library downloads."""

    def __init__(
        self, input_size: Sequence[int] = (160, 160), embedding_size: int = 512, pretrained: str | None = None
    ) -> None:
        if min(input_size) < 75:
            raise FacekitError(f"backbone.input_size is {list(input_size)}; InceptionResnetV1 needs 75 or more")
        try:
            super().__init__(pretrained, classify=True, num_classes=1)
        except (OSError, UnboundLocalError) as error:  # The second is what an unknown name gives.
            raise FacekitError(f"cannot download facenet-pytorch's {pretrained!r}: {first_line(error)}") from error
        if pretrained:
            self.card_facts = {"mean": 127.5, "std": 128.0}
        # As a classifier it does not normalise the embedding, whose length AdaFace reads.
        self.logits = nn.Identity()
        if embedding_size != 512:
            self.last_linear = nn.Linear(1792, embedding_size, bias=False)
            self.last_bn = nn.BatchNorm1d(embedding_size, eps=0.001)
