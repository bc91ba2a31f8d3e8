from collections.abc import Sequence

import timm
import torch
from torch import Tensor, nn

from facekit.core.errors import FacekitError, first_line


class TimmBackbone(nn.Module):
    """Any timm model's pooled features, followed by an embedding layer."""

    def __init__(
        self,
        name: str,
        input_size: Sequence[int] = (112, 112),
        embedding_size: int = 256,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        # `hf-hub:` and `local-dir:` names would let a checkpoint make us fetch or read what it likes.
        if ":" in name or not timm.is_model(name):
            raise FacekitError(f"timm has no model named {name!r}")
        try:
            # Transformers are built for one size.
            fixed = getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
            sizing = {"img_size": tuple(input_size)} if fixed else {}
            self.trunk = timm.create_model(name, pretrained, num_classes=0, **sizing)  # type: ignore[arg-type]
            with torch.no_grad():
                features = self.trunk.eval()(torch.zeros(1, 3, *input_size)).shape[1]
        except Exception as error:  # timm, the hub client and its HTTP library each raise their own.
            raise FacekitError(
                f"cannot {'download' if pretrained else 'build'} timm's {name}: {first_line(error)}"
            ) from error
        self.embed = nn.Sequential(nn.Linear(features, embedding_size, bias=False), nn.BatchNorm1d(embedding_size))
        # Keeps the distances between pretrained features until training improves on them.
        nn.init.orthogonal_(self.embed.get_parameter("0.weight"))
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.embed(self.trunk(images))
