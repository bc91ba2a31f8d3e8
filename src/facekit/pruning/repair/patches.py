"""A convolution or linear layer seen as matrix products, one for each of its groups of channels."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from facekit.pruning.graph.layers import Weighted


def output_rows(layer: Weighted, output: Tensor) -> Tensor:
    """[row, output], with a row for each sample and position."""
    return (output.movedim(1, -1) if isinstance(layer, nn.Conv2d) else output).flatten(0, -2)


def by_group(layer: Weighted, rows: Tensor) -> Tensor:
    """From [row, value] to [group, row, value]."""
    return rows.reshape(len(rows), getattr(layer, "groups", 1), -1).transpose(0, 1)


def input_rows(layer: Weighted, x: Tensor, rows: Tensor, output_shape: torch.Size) -> Tensor:
    """[group, row, input]: what the layer multiplies by its weights to make the chosen output rows."""
    if isinstance(layer, nn.Linear):
        return x.flatten(0, -2)[rows][None]
    height, width = output_shape[2:]
    (kernel_y, kernel_x), (stride_y, stride_x) = layer.kernel_size, layer.stride
    # Derived from the shapes, since layers with "same" padding keep no numbers for it.
    spans = [(kernel - 1) * dilation + 1 for kernel, dilation in zip(layer.kernel_size, layer.dilation, strict=True)]
    lacking = [
        (height - 1) * stride_y + spans[0] - x.shape[2],
        (width - 1) * stride_x + spans[1] - x.shape[3],
    ]
    explicit = (0, 0) if isinstance(layer.padding, str) else layer.padding
    top, left = (given or max(lack, 0) // 2 for given, lack in zip(explicit, lacking, strict=True))
    rows = rows.to(x.device)
    ys = (rows // width % height * stride_y - top)[:, None] + layer.dilation[0] * torch.arange(kernel_y).to(rows)
    xs = (rows % width * stride_x - left)[:, None] + layer.dilation[1] * torch.arange(kernel_x).to(rows)
    inside_y, inside_x = ys.clamp(0, x.shape[2] - 1), xs.clamp(0, x.shape[3] - 1)
    patches = x.movedim(1, -1)[(rows // (height * width))[:, None, None], inside_y[:, :, None], inside_x[:, None]]
    if top or left or max(lacking) > 0:
        patches = patches * ((ys == inside_y)[:, :, None] & (xs == inside_x)[:, None])[..., None]
    return by_group(layer, patches.movedim(-1, 1).flatten(1))


def with_ones(rows: Tensor) -> Tensor:
    """Add the input that the bias multiplies."""
    return functional.pad(rows, (0, 1), value=1.0)


def weight_matrix(layer: Weighted, weight: Tensor) -> Tensor:
    """[group, output, input]"""
    return weight.reshape(getattr(layer, "groups", 1), -1, weight[0].numel())
