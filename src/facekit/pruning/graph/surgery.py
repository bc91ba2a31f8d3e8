"""Physical removal of channels, and its replay from the shapes in a saved state."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from facekit.models.onnx_graph.module import WIRING_BUFFER, OnnxGraph
from facekit.models.skipped import LEFT_BUFFER, Skipped
from facekit.models.window import Margins, set_margins
from facekit.pruning.graph.layers import is_depthwise, weighted
from facekit.pruning.graph.members import ChannelGroup, Kept, Member, Mention, losses, others
from facekit.pruning.graph.rewiring import correct_nodes

__all__ = ["ChannelGroup", "Kept", "Member", "cut", "match_shapes", "replace_tensors", "sharing_weights", "silence"]

_BY_CHANNEL = ("weight", "bias", "running_mean", "running_var")


def cut(model: nn.Module, kept: Kept) -> dict[str, Tensor]:
    """Remove the other channels in place. Returns the outputs that stay in each layer that lost some."""
    staying, mentions = {}, []
    for (role, name, axis), (member, gone) in losses(kept).items():
        if role == "mentions":
            assert isinstance(member, Mention)
            mentions.append((member, gone))
            continue
        owner, _, key = name.rpartition(".") if role == "constants" else (name, "", "weight")
        module, keys = model.get_submodule(owner), _BY_CHANNEL if role == "producers" else (key,)
        tensors = {key: value.detach() for key in keys if (value := getattr(module, key, None)) is not None}
        first = next(iter(tensors.values()))
        left = others(gone, first.shape[axis])
        _reshape(model, owner, {key: x.index_select(axis, left.to(first.device)) for key, x in tensors.items()})
        if role == "producers":
            staying[name] = left
    if mentions:
        assert isinstance(model, OnnxGraph)
        correct_nodes(model, mentions)
    return staying


@torch.no_grad()
def silence(model: nn.Module, kept: Kept) -> None:
    """Compute what `cut` would, with every shape unchanged: nothing reads the other channels.

    A LayerNorm still counts them in its mean and variance, so under one the two differ a little.
    """
    for group, channels in kept.items():
        for member in group.consumers:
            weighted(model, member.layer).weight[:, member.index[others(channels, group.width)].flatten()] = 0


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
            _reshape(model, name, changed)


def _reshape(model: nn.Module, name: str, tensors: dict[str, Tensor]) -> None:
    module, (outer, _, own) = model.get_submodule(name), name.rpartition(".")
    if own == "qkv" and isinstance(module, nn.Linear) and "weight" in tensors:
        # Attention as timm writes it keeps count of its heads.
        attention = model.get_submodule(outer)
        for count in ("num_heads", "attn_dim"):
            if hasattr(attention, count):
                setattr(attention, count, getattr(attention, count) * len(tensors["weight"]) // len(module.weight))
    replace_tensors(module, tensors)


def take_state(model: nn.Module, state: Mapping[str, Tensor]) -> nn.Module:
    """Give a model the shapes and the weights of a cut copy of itself, in place."""
    device = next(model.parameters()).device
    match_shapes(model, state)
    model.to(device).load_state_dict(state)
    return model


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
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        module.normalized_shape = tuple(module.weight.shape)
