"""A layer's feature map after its normalisation and activation, in any model, functional calls included."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from facekit.pruning.probe import Probe, evaluating, watching

_NORMALISATIONS = {"batch_norm", "group_norm", "layer_norm"}
_ACTIVATIONS = {
    *("relu", "relu6", "prelu", "leaky_relu", "elu", "gelu", "silu", "mish"),
    *("hardswish", "hardtanh", "hardsigmoid", "clamp", "sigmoid", "tanh"),
}


class _AllRead(Exception):
    """The rest of the model need not run."""


class _Follower(TorchFunctionMode):
    def __init__(self, wanted: int) -> None:
        super().__init__()
        self.wanted = wanted
        self.maps: dict[str, Tensor] = {}
        # The tensor that each layer's map is still travelling in. Kept apart, since later steps may work in place.
        self._carriers: dict[str, Tensor] = {}

    def start(self, name: str, _: Tensor, output: Tensor) -> None:
        self._carriers[name], self.maps[name] = output, output.clone()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = getattr(func, "__name__", "").strip("_")
        for name in [name for name, carrier in self._carriers.items() if args and carrier is args[0]]:
            if operation in _NORMALISATIONS | _ACTIVATIONS:
                self._carriers[name], self.maps[name] = result, result.clone()
            if operation in _ACTIVATIONS or operation in ("add", "iadd"):
                del self._carriers[name]
        if len(self.maps) == self.wanted and not self._carriers:
            raise _AllRead
        return result


def activated_outputs(model: nn.Module, names: Sequence[str], probe: Probe) -> Iterator[dict[str, Tensor]]:
    """For each calibration batch, the map of each named layer."""
    for images, _ in probe.batches:
        follower = _Follower(len(set(names)))
        with (
            evaluating(model),
            torch.no_grad(),
            watching(model, names, follower.start),
            contextlib.suppress(_AllRead),
            follower,
        ):
            model(images)
        yield follower.maps
