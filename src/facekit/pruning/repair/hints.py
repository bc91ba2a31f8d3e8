"""Inner features for distillation: the ends of the last stages, where maps are small and cheap to compare."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from facekit.models.window import margins_of
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.probe import Probe, layer_inputs

STAGES = 3
FITTING_PICTURES = 64


@torch.no_grad()
def stage_ends(model: nn.Module, example: Tensor) -> list[str]:
    """At each size of map, from the smallest, the last convolution that mixes channels. Its input is the feature."""
    mixing = [layer.name for layer in trace_layers(model, example)[1:] if layer.convolution and not layer.depthwise]
    with layer_inputs(model, set(mixing)) as read:
        model(example)
    last_at_height = {read[name].shape[2]: name for name in mixing if read[name].shape[2] > 1}
    return [last_at_height[height] for height in sorted(last_at_height)]


class Hints:
    """The child has lost channels, so a linear map, fitted once, takes its features to its parent's."""

    @torch.no_grad()
    def __init__(self, child: nn.Module, parent: nn.Module, probe: Probe) -> None:
        # The child's, which may lack whole blocks.
        layers = trace_layers(child, probe.example)
        self.names = set(stage_ends(child, probe.example)[:STAGES])
        ours, theirs = (margins_of(model.get_submodule(layers[0].name)) for model in (child, parent))
        self._corner = ours.top - theirs.top, ours.left - theirs.left
        self._height = probe.example.shape[-2] - theirs.top - theirs.bottom if any(ours) else 1
        images = torch.cat([images for images, _ in probe.batches])[:FITTING_PICTURES]
        with layer_inputs(child, self.names) as found, layer_inputs(parent, self.names) as wanted:
            child(images), parent(images)
        self._maps: dict[str, tuple[Tensor, Tensor, float]] = {}
        for name in self.names:
            x, y = self._rows(found[name], wanted[name])
            centred = x - x.mean(0)
            gram = (centred.T @ centred).double()
            gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-12)
            weight = torch.linalg.solve(gram, (centred.T @ y).double()).float()
            self._maps[name] = (
                weight.T.contiguous(),
                y.mean(0) - x.mean(0) @ weight,
                float(y.var(0).mean()) + 1e-12,
            )

    def _rows(self, found: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """[position, channel] for the part of the picture that both models see."""
        stride = 2 ** round(math.log2(self._height / wanted.shape[2]))
        top, left = (int(pixels / stride) for pixels in self._corner)
        wanted = wanted[:, :, top : top + found.shape[2], left : left + found.shape[3]]
        return found.movedim(1, -1).flatten(0, 2), wanted.movedim(1, -1).flatten(0, 2)

    def loss(self, found: dict[str, Tensor], wanted: dict[str, Tensor]) -> Tensor | float:
        """The share of the parent's variance that the child misses, averaged over the stages."""
        total: Tensor | float = 0.0
        for name, (weight, bias, variance) in self._maps.items():
            x, y = self._rows(found[name], wanted[name])
            total = total + (functional.linear(x, weight, bias) - y).square().mean() / variance / len(self._maps)
        return total
