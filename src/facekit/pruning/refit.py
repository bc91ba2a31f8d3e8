"""Least squares: make each layer of a cut model reproduce its parent's output from the channels left."""

import torch
from torch import Tensor, nn

from facekit.pruning.layers import Layer, Weighted, weighted
from facekit.pruning.patches import by_group, input_rows, output_rows, weight_matrix
from facekit.pruning.probe import Probe, evaluating, watching

# The child sees all calibration images at once, so that one pass refits every layer in turn.
MAX_ACTIVATIONS = 200_000_000
ROWS_AN_INPUT = 64
MIN_ROWS, MAX_ROWS = 4096, 32768
# A layer with fewer zeros than this share was not masked.
SPARSE = 0.05


@torch.no_grad()
def refit(child: nn.Module, parent: nn.Module, layers: list[Layer], staying: dict[str, Tensor], probe: Probe) -> None:
    """`layers` are the parent's, and `staying` is what `cut` returned."""
    count = max(2, MAX_ACTIVATIONS // max(layer.activations for layer in layers))
    images = torch.cat([images for images, _ in probe.batches])[:count]
    # A depthwise filter sees its own channel only, so it has nothing to gain from the others.
    names = [layer.name for layer in layers if not layer.depthwise]
    names = names[min((names.index(name) for name in staying if name in names), default=len(names)) + 1 :]
    targets: dict[str, tuple[Tensor, Tensor]] = {}

    def record(name: str, _: Tensor, output: Tensor) -> None:
        layer = weighted(parent, name)
        wanted = output_rows(layer, output)
        enough = min(max(ROWS_AN_INPUT * layer.weight[0].numel(), MIN_ROWS), MAX_ROWS)
        rows = torch.randperm(len(wanted))[:enough]
        targets[name] = rows, wanted[rows][:, staying.get(name, slice(None))]

    def solve(name: str, x: Tensor, output: Tensor) -> Tensor:
        # A layer that runs twice is fitted on one run only; `record` kept the last.
        layer, (rows, wanted) = weighted(child, name), targets[name]
        found = output_rows(layer, output)
        if int(rows.max()) >= len(found) or name in reused:
            return output
        _correct(layer, input_rows(layer, x, rows, output.shape), by_group(layer, wanted - found[rows]))
        return layer.forward(x)

    runs: list[str] = []
    with evaluating(parent), watching(parent, names, lambda name, *_: runs.append(name)):
        parent(probe.example)
    reused = {name for name in names if runs.count(name) > 1}
    with evaluating(parent), watching(parent, names, record):
        parent(images)
    with evaluating(child), watching(child, names, solve):
        child(images)


def _correct(layer: Weighted, inputs: Tensor, misses: Tensor) -> None:
    """Ridge regression of what the layer misses on its inputs, so that thin data leaves the weights alone."""
    input_mean, miss_mean = inputs.mean(1, keepdim=True), misses.mean(1, keepdim=True)
    inputs, misses = inputs - input_mean, misses - miss_mean
    scale = inputs.norm(dim=1, keepdim=True)
    scale = scale + 1e-4 * scale.mean() + 1e-12
    inputs = inputs / scale
    rows, width = inputs.shape[1:]
    ridge = 1e-4 + 0.1 * width / rows
    free = weight_matrix(layer, layer.weight).mT != 0
    if 1 - free.float().mean() > SPARSE:
        change = _solve_with_zeros(inputs, misses, ridge, free)
    elif width <= rows:
        change = _solve(inputs.mT @ inputs, inputs.mT @ misses, ridge)
    else:
        change = inputs.mT @ _solve(inputs @ inputs.mT, misses, ridge)
    change = change / scale.mT
    layer.weight += change.mT.reshape(layer.weight.shape)
    shift = (miss_mean - input_mean @ change).flatten()
    if layer.bias is None:
        layer.bias = nn.Parameter(shift)
    else:
        layer.bias += shift


def _solve(gram: Tensor, right: Tensor, ridge: float) -> Tensor:
    gram = gram.double()
    gram.diagonal(dim1=1, dim2=2).add_(ridge)
    return torch.cholesky_solve(right.double(), torch.linalg.cholesky(gram)).float()


def _solve_with_zeros(inputs: Tensor, misses: Tensor, ridge: float, free: Tensor, steps: int = 30) -> Tensor:
    """Conjugate gradients over the weights that a mask left, for every filter at once."""
    gram = inputs.mT @ inputs if inputs.shape[2] <= inputs.shape[1] else None
    residual = direction = (inputs.mT @ misses) * free
    change = torch.zeros_like(residual)
    for _ in range(steps):
        moved = inputs.mT @ (inputs @ direction) if gram is None else gram @ direction
        moved = (moved + ridge * direction) * free
        size = residual.square().sum(1, keepdim=True) + 1e-30
        step = size / ((direction * moved).sum(1, keepdim=True) + 1e-20)
        change, residual = change + step * direction, residual - step * moved
        direction = residual + residual.square().sum(1, keepdim=True) / size * direction
    return change
