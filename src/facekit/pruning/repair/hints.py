"""Inner features for distillation: the ends of the last stages, where maps are small and cheap to compare."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from facekit.models.row_window import skipped_rows
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.probe import Probe, layer_inputs

STAGES = 3
FITTING_BATCHES = 4


class Hints:
    """The child has lost channels, so a linear map, fitted once, takes its features to its parent's."""

    @torch.no_grad()
    def __init__(self, child: nn.Module, parent: nn.Module, probe: Probe) -> None:
        layers = trace_layers(parent, probe.example)
        mixing = [layer.name for layer in layers[1:] if layer.convolution and not layer.depthwise]
        with layer_inputs(parent, set(mixing)) as read:
            parent(probe.example)
        last_at_height = {read[name].shape[2]: name for name in mixing if read[name].shape[2] > 1}
        self.names = {last_at_height[height] for height in sorted(last_at_height)[:STAGES]}
        child_rows, parent_rows = (skipped_rows(model.get_submodule(layers[0].name)) for model in (child, parent))
        top, bottom = (ours - theirs for ours, theirs in zip(child_rows, parent_rows, strict=True))
        self._share_from_top = top / max(top + bottom, 1)
        images = torch.cat([images for images, _ in probe.batches[:FITTING_BATCHES]])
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
        start = round((wanted.shape[2] - found.shape[2]) * self._share_from_top)
        wanted = wanted[:, :, start : start + found.shape[2]]
        return found.movedim(1, -1).flatten(0, 2), wanted.movedim(1, -1).flatten(0, 2)

    def loss(self, found: dict[str, Tensor], wanted: dict[str, Tensor]) -> Tensor | float:
        """The share of the parent's variance that the child misses, averaged over the stages."""
        total: Tensor | float = 0.0
        for name, (weight, bias, variance) in self._maps.items():
            x, y = self._rows(found[name], wanted[name])
            total = total + (functional.linear(x, weight, bias) - y).square().mean() / variance / len(self._maps)
        return total
