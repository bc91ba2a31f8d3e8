"""Least squares: make each layer of a cut model reproduce its parent's output from the channels left."""

import copy
from collections import Counter

import torch
from torch import Tensor, nn

from facekit.pruning.allocation.damage import position_weights
from facekit.pruning.graph.layers import Layer, Weighted, weighted
from facekit.pruning.probe import Probe, evaluating, watching
from facekit.pruning.repair.patches import by_group, input_rows, output_rows, weight_matrix

# The child sees all calibration images at once, so that one pass refits every layer in turn.
MAX_ACTIVATIONS = 200_000_000
ROWS_AN_INPUT, ENOUGH_ROWS_AN_INPUT = 64, 16
SPARE_ONE_IN, MAX_STEPS = 8, 30
MIN_ROWS, MAX_ROWS = 4096, 32768
LEAST_SCALE = 0.3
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
    # One set of weights cannot be fitted to two places.
    runs: Counter[str] = Counter()
    with evaluating(parent), watching(parent, names, lambda name, *_: runs.update([name])):
        parent(probe.example)
    names = [name for name in names if runs[name] == 1]
    weights = position_weights(parent, names, probe, images) if probe.localised else {}
    targets: dict[str, tuple[Tensor, Tensor]] = {}

    def record(name: str, _: Tensor, output: Tensor) -> None:
        layer = weighted(parent, name)
        wanted = output_rows(layer, output)
        enough = min(max(ROWS_AN_INPUT * layer.weight[0].numel(), MIN_ROWS), MAX_ROWS)
        if name in weights:
            # Drawing rows by weight is weighted least squares, with no work spent on rows that do not matter.
            bounds = weights[name].double().cumsum(0)
            rows = torch.searchsorted(bounds, torch.rand(enough) * bounds[-1])
        else:
            rows = torch.randperm(len(wanted))[:enough]
        targets[name] = rows, wanted[rows][:, staying.get(name, slice(None))]

    def solve(name: str, x: Tensor, output: Tensor) -> Tensor:
        layer, (rows, wanted) = weighted(child, name), targets[name]
        found = output_rows(layer, output)
        # Whole images are spared, since the rows of one image are much alike.
        spare = (rows * len(images) // len(found) % SPARE_ONE_IN == 0).to(x.device)
        misses, weight, bias = wanted - found[rows], layer.weight.clone(), copy.deepcopy(layer.bias)
        _correct(layer, input_rows(layer, x, rows, output.shape), by_group(layer, misses), spare)
        refitted = layer.forward(x)
        if (wanted - output_rows(layer, refitted)[rows]).norm() <= misses.norm():
            return refitted
        # Some layers are not linear in their weights: they standardise them first.
        layer.weight.copy_(weight)
        layer.bias = bias
        return output

    with evaluating(parent), watching(parent, names, record):
        parent(images)
    with evaluating(child), watching(child, names, solve):
        child(images)


def _correct(layer: Weighted, inputs: Tensor, misses: Tensor, spare: Tensor) -> None:
    """Regress what the layer misses on its inputs. The `spare` rows only judge when to stop."""
    input_mean, miss_mean = inputs.mean(1, keepdim=True), misses.mean(1, keepdim=True)
    inputs, misses = inputs - input_mean, misses - miss_mean
    scale = inputs.norm(dim=1, keepdim=True)
    # Scaled up like the others, an input that is almost always zero would get weights in the thousands.
    scale = scale.clamp(min=LEAST_SCALE * float(scale.mean()) + 1e-12)
    inputs = inputs / scale
    rows, width = inputs.shape[1:]
    free = weight_matrix(layer, layer.weight).mT != 0
    if 1 - free.float().mean() > SPARSE:
        change = _solve_stepwise(inputs, misses, spare, free)
    elif rows < ENOUGH_ROWS_AN_INPUT * width:
        change = _solve_stepwise(inputs, misses, spare, torch.ones_like(free))
    else:
        gram = (inputs.mT @ inputs).double()
        gram.diagonal(dim1=1, dim2=2).add_(1e-4 + 0.1 * width / rows)
        change = torch.cholesky_solve((inputs.mT @ misses).double(), torch.linalg.cholesky(gram)).to(inputs)
    change = change / scale.mT
    layer.weight += change.mT.reshape(layer.weight.shape)
    shift = (miss_mean - input_mean @ change).flatten()
    if layer.bias is None:
        layer.bias = nn.Parameter(shift)
    else:
        layer.bias += shift


def _solve_stepwise(inputs: Tensor, misses: Tensor, spare: Tensor, free: Tensor) -> Tensor:
    """Conjugate gradients over the free weights, stopped before it learns thin data by heart."""
    unseen, unseen_misses = inputs[:, spare], misses[:, spare]
    inputs, misses = inputs[:, ~spare], misses[:, ~spare]
    residual = direction = (inputs.mT @ misses) * free
    change = torch.zeros_like(residual)
    for _ in range(MAX_STEPS):
        moved = (inputs.mT @ (inputs @ direction) + 1e-4 * direction) * free
        size = residual.square().sum(1, keepdim=True) + 1e-30
        step = size / ((direction * moved).sum(1, keepdim=True) + 1e-20)
        left = unseen_misses - unseen @ (step * direction)
        if left.square().sum() > 0.998 * unseen_misses.square().sum():
            break
        change, residual, unseen_misses = change + step * direction, residual - step * moved, left
        direction = residual + residual.square().sum(1, keepdim=True) / size * direction
    return change
