"""EdgeFace (George and others, 2024): timm's EdgeNeXt, with its linear layers of low rank if asked."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import timm
from torch import Tensor, nn

from facekit.core.errors import check_at_least, check_choice, check_share

# timm's name for each, and the width of its stem, by which saved weights are known.
VARIANTS = {
    "xxs": ("edgenext_xx_small", 24),
    "xs": ("edgenext_x_small", 32),
    "s": ("edgenext_small", 48),
    "base": ("edgenext_base", 80),
}
STRIDE = 32
# Where `quantize_dynamic` keeps a linear layer's weight and bias.
PACKED = "_packed_params._packed_params"


class EdgeFace(nn.Module):
    """With `rank_ratio`, each linear layer is two, joined by that share of its shorter side: the paper's gamma."""

    def __init__(
        self,
        input_size: Sequence[int] = (112, 112),
        embedding_size: int = 512,
        variant: str = "xxs",
        rank_ratio: float | None = None,
    ) -> None:
        super().__init__()
        check_choice("backbone.variant", variant, tuple(VARIANTS))
        check_at_least("the shorter side of backbone.input_size", min(input_size), STRIDE)
        self.model = timm.create_model(VARIANTS[variant][0], num_classes=embedding_size)
        if rank_ratio is not None:
            check_share("backbone.rank_ratio", rank_ratio)
            for name, layer in list(self.model.named_modules()):
                if isinstance(layer, nn.Linear):
                    self.model.set_submodule(name, _of_low_rank(layer, rank_ratio))

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)


def _of_low_rank(layer: nn.Linear, ratio: float) -> nn.Sequential:
    rank = max(int(ratio * min(layer.weight.shape)), 2)
    first, second = nn.Linear(layer.in_features, rank, bias=False), nn.Linear(rank, layer.out_features)
    return nn.Sequential(OrderedDict(linear1=first, linear2=second))


def read_edgeface(saved: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """From the authors' weights, in floats or 8 bits: a state for `EdgeFace`, and the arguments that build it."""
    weights = {f"model.{key.removeprefix('model.')}": value for key, value in saved.items()}
    for layer in [key.removesuffix(PACKED) for key in weights if key.endswith(PACKED)]:
        weight, bias = weights[layer + PACKED]
        weights = {key: value for key, value in weights.items() if not key.startswith(layer)}
        weights |= {f"{layer}weight": weight.dequantize(), f"{layer}bias": bias}
    variants, stem = {width: name for name, (_, width) in VARIANTS.items()}, len(weights["model.stem.0.weight"])
    if stem not in variants:
        raise ValueError(f"it is an EdgeNeXt with a stem of {stem} channels, which no EdgeFace has")
    last = "model.head.fc.linear2.weight" if "model.head.fc.linear2.weight" in weights else "model.head.fc.weight"
    arguments = {"embedding_size": len(weights[last]), "variant": variants[stem]}
    if layers := [key.removesuffix("linear1.weight") for key in weights if key.endswith("linear1.weight")]:
        shapes = [(weights[f"{x}linear1.weight"].shape, weights[f"{x}linear2.weight"].shape) for x in layers]
        # Ranks are rounded down, so the largest share gives them all. The nudge outweighs the division's own rounding.
        shares = (rank / min(inputs, outputs) for (rank, inputs), (outputs, _) in shapes)
        arguments["rank_ratio"] = min(max(shares) + 1e-9, 1)
    return weights, arguments
