"""A layer's feature map after its normalisation and activation, however the model spells them.

An ONNX file may write SiLU as Sigmoid and Mul, and GELU as five nodes, so no list of activations would do. Instead the
layer's output is followed through every step that works value by value on it and on constants. The map is the first
such tensor that anything else reads: the next layer, a pooling, a residual sum or a second normalisation.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from facekit.pruning.probe import Probe, evaluating, watching

_NORMALISATIONS = {"batch_norm", "group_norm", "layer_norm"}
_LINEAR = {
    *("add", "iadd", "radd", "sub", "isub", "rsub", "neg", "mul", "imul", "rmul", "div", "idiv", "truediv"),
    *("clone", "contiguous", "dropout", "to"),
}
_CURVED = {
    *("relu", "relu6", "prelu", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("hardswish", "hardtanh", "hardsigmoid", "sigmoid", "tanh", "erf", "exp", "pow", "abs"),
    *("clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "where"),
}


class _AllRead(Exception):
    """The rest of the model need not run."""


@dataclass(frozen=True)
class _Step:
    """A tensor that follows from one layer's output alone."""

    layer: str
    tensor: Tensor
    # A copy, since a later step may work in place.
    values: Tensor
    activated: bool


class _Follower(TorchFunctionMode):
    """The model's input must require a gradient and its weights must not: that tells pictures from constants."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.waiting = set(names)
        self.maps: dict[str, Tensor] = {}
        self._steps: dict[int, _Step] = {}

    def follow(self, layer: str, tensor: Tensor, activated: bool = False) -> None:
        if layer in self.waiting:
            with torch.no_grad():
                self.maps[layer] = tensor.clone()
            self._steps[id(tensor)] = _Step(layer, tensor, self.maps[layer], activated)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = [self._steps.get(id(x)) for x in _varying([*args, *(kwargs or {}).values()])]
        # Reading a shape or making a comparison leaves the map where it is.
        if not (steps := [step for step in inputs if step]) or not _varying([result]):
            return result
        operation, activated = getattr(func, "__name__", "").strip("_"), any(step.activated for step in steps)
        pointwise = operation in _LINEAR | _CURVED or (operation in _NORMALISATIONS and not activated)
        if pointwise and all(step and step.layer == steps[0].layer for step in inputs):
            self.follow(steps[0].layer, result, activated or operation in _CURVED)
            return result
        for step in steps:
            self.maps[step.layer] = step.values
            self.waiting.discard(step.layer)
        self._steps = {key: step for key, step in self._steps.items() if step.layer in self.waiting}
        if not self.waiting:
            raise _AllRead
        return result


def _varying(values: Sequence[Any]) -> list[Tensor]:
    flat = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in flat if isinstance(x, Tensor) and x.requires_grad]


def activated_outputs(model: nn.Module, names: Sequence[str], probe: Probe) -> Iterator[dict[str, Tensor]]:
    """For each calibration batch, the map of each named layer."""
    for images, _ in probe.batches:
        yield _maps(model, names, images.detach().requires_grad_())


def _maps(model: nn.Module, names: Sequence[str], images: Tensor) -> dict[str, Tensor]:
    follower = _Follower(names)
    with (
        evaluating(model, gradients=False),
        torch.enable_grad(),
        # No backward pass follows, so nothing need be kept for one.
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: images),
        watching(model, names, lambda name, _, output: follower.follow(name, output)),
        contextlib.suppress(_AllRead),
        follower,
    ):
        model(images)
    return follower.maps
