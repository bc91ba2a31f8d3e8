"""Recognises arcface_torch's backbones and EdgeFace, which are saved as bare weights, by their names and shapes."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from facekit.models.backbones.iresnet import BLOCKS, IResNet
from facekit.models.backbones.mobilefacenet import MobileFaceNet


def read_backbone(saved: Mapping[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """From `backbone.pt`, `model.pt` or a training checkpoint: the network, and the arguments that build it."""
    weights = {key.removeprefix("module."): x for key, x in saved.get("state_dict_backbone", saved).items()}
    module: nn.Module
    if "layer1.0.prelu.weight" in weights:
        depths: dict[tuple[int, ...], int] = {blocks: depth for depth, blocks in BLOCKS.items()}
        blocks = tuple(_count(weights, rf"layer{stage}\.\d+\.conv1\.weight") for stage in (1, 2, 3, 4))
        if blocks not in depths:
            raise ValueError(f"it is an IResNet with {blocks} blocks; facekit has those of depth 18 to 100")
        arguments: dict[str, Any] = {"embedding_size": len(weights["fc.weight"]), "depth": depths[blocks]}
        module = IResNet(**arguments)
    elif "conv_sep.layers.0.weight" in weights:
        counts = [_count(weights, rf"layers\.{n}\.layers\.\d+\.layers\.0\.layers\.0\.weight") for n in (1, 3, 5, 7)]
        arguments = {
            "embedding_size": len(weights["features.layers.2.weight"]),
            "stream": len(weights["layers.0.layers.0.weight"]) // 64,
            "blocks": [max(counts[0], 1), *counts[1:]],
        }
        module = MobileFaceNet(**arguments)
        # The layers come in the same order under other names, and our last is a 1 x 1 convolution.
        pairs = zip(module.state_dict().items(), weights.values(), strict=True)
        weights = {name: theirs.reshape(ours.shape) for (name, ours), theirs in pairs}
    elif "mask_token" in weights:
        from facekit.models.backbones.face_vit import FaceVit

        arguments = {
            "embedding_size": len(weights["feature.2.weight"]),
            "width": weights.pop("mask_token").shape[2],
            "depth": _count(weights, r"blocks\.\d+\.attn\.qkv\.weight"),
        }
        module = FaceVit(**arguments)
    elif any(key.endswith("xca.temperature") for key in weights):
        from facekit.models.backbones.edgeface import EdgeFace, read_edgeface

        weights, arguments = read_edgeface(weights)
        module = EdgeFace(**arguments)
    else:
        raise ValueError("it is not facekit's, an EdgeFace, or an IResNet, MobileFaceNet or ViT of arcface_torch")
    module.load_state_dict(weights)
    return module.eval(), arguments


def _count(weights: Mapping[str, Tensor], pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in weights)
