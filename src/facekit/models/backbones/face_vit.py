from collections.abc import Sequence
from functools import partial

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn


class FaceVit(VisionTransformer):
    """The vision transformer of arcface_torch: patches of 9 pixels, no class token, and every token embedded."""

    def __init__(
        self,
        input_size: Sequence[int] = (112, 112),
        embedding_size: int = 512,
        width: int = 256,
        depth: int = 12,
        drop_path: float = 0.1,
    ) -> None:
        super().__init__(
            img_size=(input_size[0], input_size[1]),
            patch_size=9,
            num_classes=0,
            global_pool="",
            class_token=False,
            embed_dim=width,
            depth=depth,
            num_heads=8,
            qkv_bias=False,
            drop_path_rate=drop_path,
            act_layer=nn.ReLU6,
            norm_layer=partial(nn.LayerNorm, eps=1e-5),
        )
        self.feature = nn.Sequential(
            nn.Linear(width * (input_size[0] // 9) * (input_size[1] // 9), width, bias=False),
            nn.BatchNorm1d(width, eps=2e-5),
            nn.Linear(width, embedding_size, bias=False),
            nn.BatchNorm1d(embedding_size, eps=2e-5),
        )

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        return self.feature(self.forward_features(images).flatten(1))
