from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from facekit.pruning.graph.layers import LayerSelector, trace_layers, weighted


class MaskRule(ABC):
    """Says which weights stay. It never cuts or trains, and keeps nothing between calls."""

    @abstractmethod
    def mask(self, weight: Tensor) -> Tensor:
        """True where a weight of [out, in, height, width] stays."""


@dataclass
class Masking:
    """A rule, and the layers that it applies to: by default the convolutions, less the first and depthwise ones.

    Example:
        Masking(DynamicMask(r_set=0.6), LayerSelector(names=["blocks.*"]))
    """

    rule: MaskRule
    layers: LayerSelector = field(default_factory=LayerSelector)

    def targets(self, model: nn.Module, example: Tensor) -> list[str]:
        layers = trace_layers(model, example)
        # The stem, depthwise convolutions and the embedding layer have too few weights to spare.
        inner = [layer for layer in layers[1:-1] if not layer.depthwise]
        # A linear layer that runs at every position of a map is a 1 x 1 convolution, as most of EdgeFace's are.
        usual = [layer for layer in inner if layer.convolution or layer.activations > layer.filters]
        return [layer.name for layer in self.layers.select(layers, usual)]

    @torch.no_grad()
    def apply(self, model: nn.Module, targets: list[str]) -> float:
        """Set the pruned weights to zero. Returns the share of the targets' weights that are zero."""
        weights = [weighted(model, name).weight for name in targets]
        for weight in weights:
            stays = self.rule.mask(weight if weight.ndim == 4 else weight[..., None, None]).view_as(weight)
            # A product would leave zeros of both signs, which compress worse.
            weight.masked_fill_(stays.logical_not(), 0)
        return sum(int((weight == 0).sum()) for weight in weights) / sum(weight.numel() for weight in weights)
