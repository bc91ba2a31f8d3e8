"""Removing margins of the picture. Aligned crops all have hair and background there, and every layer pays for it."""

import contextlib
import copy
import math

import torch
from torch import Tensor, nn

from facekit.models.window import Margins, margins_of, set_margins
from facekit.pruning.graph.layers import Layer, weighted
from facekit.pruning.graph.surgery import replace_tensors
from facekit.pruning.probe import evaluating, watching

Shapes = dict[str, tuple[torch.Size, torch.Size]]


def trim_steps(model: nn.Module, layers: list[Layer], example: Tensor) -> list[Margins]:
    """The least that can go from each side.

    At the top and the left it is a whole stride of the network, so that every feature that stays is computed as
    before. At the other sides the grid does not move, and half a stride can go.
    """
    shapes = _shapes(model, layers, example)
    if not (last := _last_map(shapes, layers)) or not layers[0].convolution:
        return []
    stride = _stride(model, layers[0].name, last, shapes)
    half = max(stride // 2, 1)
    return [Margins(top=stride), Margins(bottom=half), Margins(left=stride), Margins(right=half)]


@torch.no_grad()
def trimmed(model: nn.Module, layers: list[Layer], example: Tensor, more: Margins) -> nn.Module | None:
    """A copy that skips these margins too, or None if the model is tied to its size."""
    shapes = _shapes(model, layers, example)
    with evaluating(model):
        expected = model(example)
    # Only a model with one output for the whole picture can do without a part of it.
    if not isinstance(expected, Tensor) or not layers[0].convolution or not (before := _last_map(shapes, layers)):
        return None
    result = copy.deepcopy(model).eval()
    first = weighted(result, layers[0].name)
    set_margins(first, margins_of(first).plus(more))
    after = _shapes(result, layers, example).get(before, (None, None))[1]
    if after is None or min(after[2:]) < 2:
        return None
    stride, whole = _stride(model, layers[0].name, before, shapes), shapes[before][1][1:]
    top, left = more.top // stride, more.left // stride
    staying = ..., slice(top, top + after[2]), slice(left, left + after[3])
    for layer in layers:
        module, (read, written) = weighted(result, layer.name), shapes[layer.name]
        if layer.convolution and module.weight.shape[2:] == read[2:] == whole[1:] and written[2] == 1:
            replace_tensors(module, {"weight": module.weight[staying].clone()})
        elif read[1:] == (whole.numel(),):
            replace_tensors(module, {"weight": module.weight.reshape(-1, *whole)[staying].flatten(1).clone()})
    try:
        return result if result(example).shape == expected.shape else None
    except (RuntimeError, AssertionError):
        return None


@torch.no_grad()
def _shapes(model: nn.Module, layers: list[Layer], example: Tensor) -> Shapes:
    """What each layer reads and writes, as far as the model runs."""
    shapes: Shapes = {}

    def note(name: str, x: Tensor, output: Tensor) -> None:
        shapes[name] = x.shape, output.shape

    names = [layer.name for layer in layers]
    with evaluating(model), watching(model, names, note), contextlib.suppress(RuntimeError, AssertionError):
        model(example)
    return shapes


def _last_map(shapes: Shapes, layers: list[Layer]) -> str | None:
    return next((x.name for x in reversed(layers) if x.convolution and shapes[x.name][1][2] > 1), None)


def _stride(model: nn.Module, first: str, last: str, shapes: Shapes) -> int:
    margins = margins_of(weighted(model, first))
    return 2 ** round(math.log2((shapes[first][0][2] - margins.top - margins.bottom) / shapes[last][1][2]))
