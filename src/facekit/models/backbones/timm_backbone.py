from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from facekit.core.errors import FacekitError, first_line


class TimmBackbone(nn.Module):
    """Any timm model's last features, followed by an embedding layer.

    With `stage`, the model ends at that feature map, counted from 0 as timm's `out_indices` does.
    """

    @torch.enable_grad()
    def __init__(
        self,
        name: str,
        input_size: Sequence[int] = (112, 112),
        embedding_size: int = 256,
        pretrained: bool = False,
        stage: int | None = None,
    ) -> None:
        super().__init__()
        self.stage = stage
        # `hf-hub:` and `local-dir:` names would let a checkpoint make us fetch or read what it likes.
        if ":" in name or not timm.is_model(name):
            raise FacekitError(f"timm has no model named {name!r}")
        try:
            # Transformers are built for one size.
            fixed = getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
            settings: dict[str, Any] = {"img_size": tuple(input_size)} if fixed else {}
            settings |= {"num_classes": 0} if stage is None else {"features_only": True, "out_indices": [stage]}
            self.trunk = timm.create_model(name, pretrained, **settings)
            features = self.eval().features(torch.zeros(1, 3, *input_size))
        except Exception as error:  # timm, the hub client and its HTTP library each raise their own.
            raise FacekitError(
                f"cannot {'download' if pretrained else 'build'} timm's {name}: {first_line(error)}"
            ) from error
        if pretrained:
            # timm gives them for pixels from 0 to 1.
            recipe: Any = self.trunk.pretrained_cfg
            self.card_facts = {key: tuple(255 * x for x in recipe[key]) for key in ("mean", "std")}
        # Some of a classifier's head outlives num_classes=0, and DDP refuses weights that get no gradient.
        features.sum().backward()
        for parameter in self.trunk.parameters():
            parameter.requires_grad_(parameter.grad is not None).grad = None
        self.embed = nn.Sequential(
            nn.Linear(features.shape[1], embedding_size, bias=False), nn.BatchNorm1d(embedding_size)
        )
        # Keeps the distances between pretrained features until training improves on them.
        nn.init.orthogonal_(self.embed.get_parameter("0.weight"))
        self.train()

    def features(self, images: Tensor) -> Tensor:
        # Faces are aligned, so where a feature lies matters: the map is flattened, not pooled.
        maps = self.trunk.forward_features(images) if self.stage is None else self.trunk(images)[0]  # type: ignore[operator]
        return maps.flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.embed(self.features(images))
