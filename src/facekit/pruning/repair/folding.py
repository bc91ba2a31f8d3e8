"""Training without the BatchNorms, whose frozen statistics only cost time: a fifth of a MobileNet's step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from facekit.pruning.graph.layers import Weighted
from facekit.pruning.probe import evaluating, every_value, watching


@torch.no_grad()
def fold_norms(model: nn.Module, example: Tensor) -> list[str]:
    """Move each BatchNorm's work into the layer before it. Returns the names of those that now change nothing.

    They stay, with the statistics that their new input has, so that later training can still use them.
    """
    pairs = _pairs(model, example)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with evaluating(model):
        expected = every_value(model(example))
        for norm, layer in pairs.items():
            _fold(model.get_submodule(norm), model.get_submodule(layer))  # type: ignore[arg-type]
        with skipping(model, list(pairs)):
            if (every_value(model(example)) - expected).norm() <= 0.005 * expected.norm():
                return list(pairs)
    # Something else reads a layer's output, or a layer standardises its weights.
    restore(model, before)
    return []


def restore(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load a state from before the folding. The biases that it added become zeros."""
    model.load_state_dict({key: state.get(key, torch.zeros_like(x)) for key, x in model.state_dict().items()})


@contextmanager
def skipping(model: nn.Module, names: list[str]) -> Iterator[None]:
    modules = [model.get_submodule(name) for name in names]
    for module in modules:
        module.forward = lambda x: x
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _pairs(model: nn.Module, example: Tensor) -> dict[str, str]:
    """For each plain BatchNorm that reads a layer's output, that layer."""
    modules, pairs = dict(model.named_modules()), {}
    last: list[tuple[str, Tensor]] = []

    def see(name: str, x: Tensor, output: Tensor) -> None:
        if isinstance(modules[name], Weighted):
            last[:] = [(name, output)]
        elif last and last[0][1] is x and modules[name].affine and modules[name].track_running_stats:
            pairs[name] = last[0][0]

    # A subclass may add an activation.
    names = [name for name, x in modules.items() if isinstance(x, Weighted) or type(x).forward is _BatchNorm.forward]
    with evaluating(model), watching(model, names, see):
        model(example)
    return {norm: layer for norm, layer in pairs.items() if len(modules[norm].weight) == len(modules[layer].weight)}


def _fold(norm: _BatchNorm, layer: Weighted) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    layer.weight *= scale.view(-1, *[1] * (layer.weight.ndim - 1))
    layer.bias = nn.Parameter(((0 if layer.bias is None else layer.bias) - norm.running_mean) * scale + norm.bias)
    norm.running_mean.copy_(norm.bias)
    norm.running_var *= scale.square()
    norm.weight.copy_((norm.running_var + norm.eps).sqrt())
