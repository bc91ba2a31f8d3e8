"""Least squares: make each layer of a cut model reproduce its parent's output from the channels left."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from facekit.core.parallel import progress
from facekit.pruning.allocation.damage import position_weights
from facekit.pruning.graph.layers import Layer, Weighted, add_bias, is_masked, weighted, weighted_layers
from facekit.pruning.probe import Probe, evaluating, watching
from facekit.pruning.repair.lockstep import layer_by_layer
from facekit.pruning.repair.patches import by_group, input_rows, output_rows, weight_matrix

# One layer's input is held for all the pictures at once, so large feature maps limit their number.
MAX_ACTIVATIONS = 210_000_000
ROWS_AN_INPUT, ENOUGH_ROWS_AN_INPUT = 32, 8
SPARE_ONE_IN, MAX_STEPS = 8, 30
MIN_ROWS, MAX_ROWS = 4096, 16384
LEAST_SCALE = 0.3


@dataclass(frozen=True)
class _Target:
    """Some rows of a parent layer's output for one batch."""

    shape: torch.Size
    rows: Tensor
    values: Tensor
    # Those of the pictures that only judge a fit. Whole pictures are spared, since the rows of one are much alike.
    spare: Tensor


@torch.no_grad()
def refit(child: nn.Module, parent: nn.Module, layers: list[Layer], staying: dict[str, Tensor], probe: Probe) -> None:
    """`layers` are the parent's, and `staying` is what `cut` returned."""
    batches = probe.pieces
    batches = batches[: max(1, MAX_ACTIVATIONS // max(layer.activations for layer in layers) // len(batches[0]))]
    names = _to_refit(child, layers, staying, probe)
    targets = _targets(parent, names, staying, probe, batches)
    with evaluating(child):
        arrivals = zip(names, layer_by_layer(child, names, batches), strict=True)
        for name, read in progress(arrivals, "Refitting", len(names)):
            _fit(weighted(child, name), read, targets.pop(name))


def _to_refit(child: nn.Module, layers: list[Layer], staying: dict[str, Tensor], probe: Probe) -> list[str]:
    # A depthwise filter sees its own channel only, so it has nothing to gain from the others.
    present = weighted_layers(child)
    names = [layer.name for layer in layers if not layer.depthwise]
    runs: Counter[str] = Counter()
    with evaluating(child), watching(child, [x for x in names if x in present], lambda name, *_: runs.update([name])):
        child(probe.example)
    changed = min((index for index, name in enumerate(names) if name in staying or not runs[name]), default=len(names))
    # One set of weights cannot be fitted to two places.
    return [name for name in names[changed + 1 :] if runs[name] == 1]


def _targets(
    parent: nn.Module, names: list[str], staying: dict[str, Tensor], probe: Probe, batches: list[Tensor]
) -> dict[str, list[_Target]]:
    weights = position_weights(parent, names, probe, batches) if probe.localised else {}
    targets: dict[str, list[_Target]] = defaultdict(list)

    def record(name: str, _: Tensor, output: Tensor) -> None:
        layer, number = weighted(parent, name), len(targets[name])
        wanted = output_rows(layer, output)
        enough = min(max(ROWS_AN_INPUT * layer.weight[0].numel(), MIN_ROWS), MAX_ROWS)
        if name in weights:
            # Drawing rows by weight is weighted least squares, with no work spent on rows that do not matter.
            bounds = weights[name][number].double().cumsum(0)
            rows = torch.searchsorted(bounds, torch.rand(1 + int(2 * enough * bounds[-1])) * bounds[-1])
        else:
            rows = torch.randperm(len(wanted))[: -(-enough // len(batches))]
        spare = (rows * len(batches[number]) // len(wanted) + number * len(batches[0])) % SPARE_ONE_IN == 0
        targets[name].append(_Target(output.shape, rows, wanted[rows][:, staying.get(name, slice(None))], spare))

    with evaluating(parent), watching(parent, names, record):
        for images in progress(batches, "Running the parent", len(batches)):
            parent(images)
    return targets


def _fit(layer: Weighted, read: list[Tensor], targets: list[_Target]) -> None:
    inputs = torch.cat([input_rows(layer, x, t.rows, t.shape) for x, t in zip(read, targets, strict=True)], 1)
    found = inputs @ weight_matrix(layer, layer.weight).mT
    found += 0 if layer.bias is None else by_group(layer, layer.bias[None])
    true = by_group(layer, output_rows(layer, layer.forward(read[0]))[targets[0].rows])
    # Some layers are not linear in their weights: they standardise them first.
    if (found[:, : true.shape[1]] - true).norm() <= 0.01 * true.norm():
        misses = by_group(layer, torch.cat([target.values for target in targets])) - found
        _correct(layer, inputs, misses, torch.cat([target.spare for target in targets]).to(inputs.device))


def _correct(layer: Weighted, inputs: Tensor, misses: Tensor, spare: Tensor) -> None:
    """Regress what the layer misses on its inputs. The `spare` rows only judge when to stop."""
    input_mean, miss_mean = inputs.mean(1, keepdim=True), misses.mean(1, keepdim=True)
    inputs -= input_mean
    misses -= miss_mean
    scale = inputs.square().sum(1, keepdim=True).sqrt()
    # Scaled up like the others, an input that is almost always zero would get weights in the thousands.
    scale = scale.clamp(min=LEAST_SCALE * float(scale.mean()) + 1e-12)
    inputs /= scale
    rows, width = inputs.shape[1:]
    free = weight_matrix(layer, layer.weight).mT != 0
    if is_masked(layer):
        change = _solve_stepwise(inputs, misses, spare, free)
    elif rows < ENOUGH_ROWS_AN_INPUT * width:
        change = _solve_stepwise(inputs, misses, spare, torch.ones_like(free))
    else:
        gram = (inputs.mT @ inputs).double()
        gram.diagonal(dim1=1, dim2=2).add_(1e-4 + 0.1 * width / rows)
        change = torch.cholesky_solve((inputs.mT @ misses).double(), torch.linalg.cholesky(gram)).to(inputs)
    change = change / scale.mT
    layer.weight += change.mT.reshape(layer.weight.shape)
    add_bias(layer, (miss_mean - input_mean @ change).flatten())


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
