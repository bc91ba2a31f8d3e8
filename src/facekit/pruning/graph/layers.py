"""The layers that hold a model's cost, and the one way in which every method selects among them."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from facekit.core.errors import FacekitError, check_choice
from facekit.pruning.probe import evaluating, watching

Weighted = nn.Conv2d | nn.Linear


@dataclass(frozen=True)
class Layer:
    name: str
    # Position in the forward pass, from 0.
    index: int
    macs: int
    parameters: int
    # Values written for one sample.
    activations: int
    convolution: bool
    depthwise: bool
    filters: int


def is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d) and 1 < module.groups == module.in_channels == module.out_channels


def is_masked(layer: Weighted) -> bool:
    """Whether so many of its weights are zero that a mask must have set them."""
    sizes = layer.weight.detach().flatten(1).abs()
    least = sizes.masked_fill(sizes == 0, torch.inf).amin(1, keepdim=True)
    # Weights that were once rounded to 8 bits have zeros too, but about twice as many on the levels next to zero.
    rounded = ((sizes - least).abs() < 1e-3 * least).sum() - len(sizes)
    return bool((sizes == 0).sum() - rounded.clamp(min=0) > 0.05 * sizes.numel())


def add_bias(layer: Weighted, shift: Tensor) -> None:
    layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias + shift)


def weighted(model: nn.Module, name: str) -> Weighted:
    module = model.get_submodule(name)
    assert isinstance(module, Weighted)
    return module


def weighted_layers(model: nn.Module) -> dict[str, Weighted]:
    """By name. A layer that went with its block may have left a module of another kind under its name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Weighted)}


def trace_layers(model: nn.Module, example: Tensor) -> list[Layer]:
    """Convolutions and linear layers in the order in which they run."""
    modules = weighted_layers(model)
    written: dict[str, int] = {}

    def count(name: str, _: Tensor, output: Tensor) -> None:
        written[name] = written.get(name, 0) + output.numel() // len(example)

    with evaluating(model), torch.no_grad(), watching(model, list(modules), count):
        model(example)
    return [
        Layer(
            name,
            index,
            macs=activations * modules[name].weight[0].numel(),
            parameters=sum(parameter.numel() for parameter in modules[name].parameters()),
            activations=activations,
            convolution=isinstance(modules[name], nn.Conv2d),
            depthwise=is_depthwise(modules[name]),
            filters=len(modules[name].weight),
        )
        for index, (name, activations) in enumerate(written.items())
    ]


@dataclass(frozen=True)
class LayerSelector:
    """`indices` and `names` list layers; the minimums filter. With `match="any"`, one condition is enough.

    A FLOP is half a multiply-accumulate. Names may hold `*` and `?`.
    """

    indices: Sequence[int] = ()
    names: Sequence[str] = ()
    min_flops: float | None = None
    min_params: float | None = None
    min_flops_share: float | None = None
    min_params_share: float | None = None
    match: str = "all"
    exclude: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_choice("layers.match", self.match, ("all", "any"))
        if isinstance(self.names, str) or isinstance(self.exclude, str) or isinstance(self.indices, int):
            raise FacekitError("layers.indices, layers.names and layers.exclude are lists, such as [a,b]")

    def select(self, layers: list[Layer], usual: list[Layer]) -> list[Layer]:
        """A layer outside `usual`, the method's own candidates, is a target only if it is listed."""
        listed = self._listed(layers)
        excluded = _matching(layers, self.exclude)
        flops, parameters = 2 * sum(x.macs for x in layers), sum(x.parameters for x in layers)

        def chosen(layer: Layer) -> bool:
            measures = (
                (self.min_flops, 2 * layer.macs),
                (self.min_params, layer.parameters),
                (self.min_flops_share, 2 * layer.macs / flops),
                (self.min_params_share, layer.parameters / parameters),
            )
            conditions = [value >= least for least, value in measures if least is not None]
            conditions += [layer in listed] if listed else []
            met = all(conditions) if self.match == "all" or not conditions else any(conditions)
            return met and (layer in usual or layer in listed) and layer not in excluded

        if targets := [layer for layer in layers if chosen(layer)]:
            return targets
        raise FacekitError("the `layers` settings select no layer")

    def _listed(self, layers: list[Layer]) -> set[Layer]:
        for index in self.indices:
            if not -len(layers) <= index < len(layers):
                raise FacekitError(f"layers.indices has {index}, but the model has {len(layers)} layers")
        return {layers[index] for index in self.indices} | _matching(layers, self.names)


def _matching(layers: list[Layer], patterns: Sequence[str]) -> set[Layer]:
    found: set[Layer] = set()
    for pattern in patterns:
        matches = {layer for layer in layers if fnmatch.fnmatchcase(layer.name, pattern)}
        if not matches:
            examples = ", ".join(layer.name for layer in layers[:3])
            raise FacekitError(f"no layer is named {pattern!r}; the first are {examples}")
        found |= matches
    return found
