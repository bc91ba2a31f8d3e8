"""Physical removal of channels, and its replay from the shapes in a saved state."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from facekit.models.onnx_graph.module import WIRING_BUFFER, OnnxGraph
from facekit.models.skipped import LEFT_BUFFER, Skipped
from facekit.models.window import Margins, set_margins
from facekit.pruning.graph.layers import is_depthwise, weighted

_BY_CHANNEL = ("weight", "bias", "running_mean", "running_var")
# What a model raises when its code does not suit the shapes that a trial gave it.
RUN_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError, AttributeError, TypeError)


@dataclass(frozen=True, eq=False)
class Member:
    layer: str
    # [channel, position]: where each channel of the group lies in the layer. A flatten gives many positions.
    index: Tensor


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Channels that can only go together. Members are in the order in which they run."""

    width: int
    # Layers whose filters make the channels. A residual stream has several.
    producers: tuple[Member, ...]
    # Layers that pass each channel on by itself: depthwise, BatchNorm, PReLU.
    followers: tuple[Member, ...]
    # Layers that mix the channels into others.
    consumers: tuple[Member, ...]

    @property
    def name(self) -> str:
        return self.producers[0].layer


# The channels that stay in each group, in rising order.
Kept = Mapping[ChannelGroup, Tensor]


def _others(indices: Tensor, width: int) -> Tensor:
    left = torch.ones(width, dtype=torch.bool)
    left[indices.cpu()] = False
    return left.nonzero().flatten()


def cut(model: nn.Module, kept: Kept) -> dict[str, Tensor]:
    """Remove the other channels in place. Returns the outputs that stay in each layer that lost some."""
    outputs: dict[str, list[Tensor]] = defaultdict(list)
    inputs: dict[str, list[Tensor]] = defaultdict(list)
    for group, channels in kept.items():
        if len(removed := _others(channels, group.width)):
            for side, members in ((outputs, group.producers + group.followers), (inputs, group.consumers)):
                for member in members:
                    side[member.layer].append(member.index[removed].flatten())
    staying = {}
    for name, parts in outputs.items():
        module = model.get_submodule(name)
        tensors = {key: value for key, value in module.state_dict().items() if key in _BY_CHANNEL}
        staying[name] = _others(torch.cat(parts), len(next(iter(tensors.values()))))
        replace_tensors(module, {key: value[staying[name]] for key, value in tensors.items()})
    for name, parts in inputs.items():
        weight = weighted(model, name).weight.detach()
        replace_tensors(weighted(model, name), {"weight": weight[:, _others(torch.cat(parts), weight.shape[1])]})
    return staying


@torch.no_grad()
def silence(model: nn.Module, kept: Kept) -> None:
    """Compute what `cut` would, with every shape unchanged: nothing reads the other channels."""
    for group, channels in kept.items():
        for member in group.consumers:
            weighted(model, member.layer).weight[:, member.index[_others(channels, group.width)].flatten()] = 0


def match_shapes(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Give a freshly built model the shapes of a saved one, which may have lost channels, rows and blocks."""
    for name, module in list(model.named_modules()):
        prefix = f"{name}." if name else ""
        if isinstance(module, OnnxGraph) and prefix + WIRING_BUFFER in state:
            module.take_wiring(state[prefix + WIRING_BUFFER])
        elif prefix + LEFT_BUFFER in state:
            model.set_submodule(name, Skipped(state[prefix + LEFT_BUFFER].clone()))
    for name, module in model.named_modules():
        if any(margins := Margins.saved_in(state, f"{name}.")):
            set_margins(module, margins)
        changed = {}
        for key, current in (*module._parameters.items(), *module._buffers.items()):
            saved = state.get(f"{name}.{key}" if name else key)
            if saved is not None and (current is None or current.shape != saved.shape):
                changed[key] = saved.clone()
        if changed:
            replace_tensors(module, changed)


def sharing_weights(model: nn.Module) -> nn.Module:
    """A copy that costs no memory. It may be cut, which replaces tensors, but not trained or silenced."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def replace_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    depthwise = is_depthwise(module)
    for key, value in tensors.items():
        if key in module._parameters:
            trainable = getattr(getattr(module, key), "requires_grad", True)
            setattr(module, key, nn.Parameter(value.contiguous(), requires_grad=trainable))
        else:
            setattr(module, key, value)
    if isinstance(module, nn.Conv2d):
        width = len(module.weight)
        module.kernel_size = tuple(module.weight.shape[2:])
        module.groups = width if depthwise else module.groups
        module.out_channels, module.in_channels = width, module.weight.shape[1] * module.groups
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, _BatchNorm):
        module.num_features = len(next(iter(tensors.values())))
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
    elif isinstance(module, nn.LayerNorm):
        module.normalized_shape = tuple(module.weight.shape)
