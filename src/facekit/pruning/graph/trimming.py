"""Removing rows of the picture. Aligned crops all have hair in the same place, and every layer pays for it."""

import copy
import math

import torch
from torch import Tensor, nn

from facekit.models.row_window import skip_rows, skipped_rows
from facekit.pruning.graph.layers import Layer, weighted
from facekit.pruning.graph.surgery import replace_tensors
from facekit.pruning.probe import Probe, evaluating, watching


@torch.no_grad()
def without_row(model: nn.Module, layers: list[Layer], probe: Probe, top: bool) -> nn.Module | None:
    """A copy that has one row fewer in its last feature map, or None if the model is tied to its size."""
    shapes: dict[str, tuple[torch.Size, torch.Size]] = {}

    def note(name: str, x: Tensor, output: Tensor) -> None:
        shapes[name] = x.shape, output.shape

    with evaluating(model), watching(model, [layer.name for layer in layers], note):
        expected = model(probe.example)
    maps = [shapes[layer.name][1] for layer in layers if layer.convolution and shapes[layer.name][1][2] > 1]
    # Only a model with one output for the whole picture can do without a part of it.
    if not isinstance(expected, Tensor) or not layers[0].convolution or not maps or maps[-1][2] < 3:
        return None
    channels, rows, columns = maps[-1][1:]
    # A whole stride of the network goes, so every feature that stays is computed as before.
    above, below = skipped_rows(weighted(model, layers[0].name))
    stride = 2 ** round(math.log2((shapes[layers[0].name][0][2] - above - below) / rows))
    staying = slice(1, None) if top else slice(-1)
    trimmed = copy.deepcopy(model).eval()
    skip_rows(weighted(trimmed, layers[0].name), above + stride * top, below + stride * (not top))
    for layer in layers:
        module, (read, written) = weighted(trimmed, layer.name), shapes[layer.name]
        if layer.convolution and module.weight.shape[2] == read[2] == rows and written[2] == 1:
            replace_tensors(module, {"weight": module.weight[:, :, staying].clone()})
        elif read[1:] == (channels * rows * columns,):
            weight = module.weight.reshape(-1, channels, rows, columns)
            replace_tensors(module, {"weight": weight[:, :, staying].flatten(1).clone()})
    try:
        return trimmed if trimmed(probe.example).shape == expected.shape else None
    except (RuntimeError, AssertionError):
        return None
