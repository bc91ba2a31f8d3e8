"""Which channels are coupled. The only file that uses Torch-Pruning."""

import copy
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from facekit.pruning.graph.layers import Layer, Weighted, is_depthwise, weighted
from facekit.pruning.graph.surgery import ChannelGroup, Member, cut, silence
from facekit.pruning.probe import Probe, evaluating

# Backward nodes that say nothing about why a group cannot be cut.
_HARMLESS = {
    "Add",
    "Relu",
    "Output",
    "T",
    "Clone",
    "Gelu",
    "Silu",
    "Hardswish",
    "Addmm",
    "Mm",
    "View",
    "UnsafeView",
    "Alias",
}


def find_groups(model: nn.Module, layers: list[Layer], probe: Probe) -> tuple[list[ChannelGroup], dict[str, str]]:
    """The groups that can be cut, from the input on, and for each layer left whole, the operator in the way."""
    names = {module: name for name, module in model.named_modules()}
    order = {layer.name: layer.index for layer in layers}
    groups, obstacles, suspects = [], {}, {}
    seen: set[str] = set()
    with evaluating(model, gradients=True), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph = torch_pruning.DependencyGraph().build_dependency(model, (probe.example,), verbose=False)
    for layer in layers:
        module = weighted(model, layer.name)
        if layer.name in seen or layer.depthwise or module not in graph.module2node:
            continue
        width = len(module.weight)
        try:
            items = graph.get_pruning_group(
                module, graph.get_pruner_of_module(module).prune_out_channels, [*range(width)]
            )
        except (IndexError, TypeError, ZeroDivisionError):
            # Its index arithmetic fails on attention's reshapes.
            obstacles[layer.name] = "Reshape"
            continue
        group, obstacle, operators = _describe(items, graph, width, names, order)
        seen |= {member.layer for member in group.producers}
        # With nothing to read them, the channels are the model's output.
        if group.consumers and width > 1:
            if obstacle:
                obstacles[layer.name] = obstacle
            else:
                groups.append(group)
                suspects[group] = operators
    failed = _failing(model, groups, probe)
    obstacles |= {group.name: ", ".join(sorted(suspects[group])) or "Reshape" for group in failed}
    return [group for group in groups if group not in failed], obstacles


def _describe(
    items: Iterable[Any], graph: Any, width: int, names: dict[nn.Module, str], order: dict[str, int]
) -> tuple[ChannelGroup, str | None, set[str]]:
    producers: list[Member] = []
    followers: list[Member] = []
    consumers: list[Member] = []
    obstacle, operators = None, set()
    for item in items:
        module = item.dep.target.module
        if isinstance(module, nn.Parameter) or module not in names:
            operators.add(
                getattr(item.dep.target.grad_fn, "operator", None)
                or re.sub(r"Backward\d*$", "", item.dep.target.grad_fn.name())
            )
            continue
        if isinstance(module, nn.PReLU) and module.num_parameters == 1:
            continue
        if isinstance(module, _BatchNorm | nn.PReLU) or is_depthwise(module):
            role = followers
        elif isinstance(module, Weighted):
            role = producers if graph.is_out_channel_pruning_fn(item.dep.handler) else consumers
            if getattr(module, "groups", 1) > 1:
                obstacle = f"the grouped convolution {names[module]}"
        else:
            obstacle = f"{type(module).__name__} {names[module]}"
            continue
        index = _index_by_channel(item, width)
        if index is None or (role is producers and len(module.weight) != width):
            obstacle = obstacle or f"Split or Concat at {names[module]}"
            index = torch.arange(width)[:, None]
        if all(member.layer != names[module] or not member.index.equal(index) for member in role):
            role.append(Member(names[module], index))

    def in_order(members: list[Member]) -> tuple[Member, ...]:
        return tuple(sorted(members, key=lambda member: order.get(member.layer, 0)))

    group = ChannelGroup(width, in_order(producers), tuple(followers), in_order(consumers))
    return group, obstacle, operators - _HARMLESS


def _index_by_channel(item: Any, width: int) -> Tensor | None:
    if not item.idxs or None in item.root_idxs:
        return None
    channels, positions = torch.tensor(sorted(set(zip(item.root_idxs, item.idxs, strict=True)))).T
    if len(channels.bincount(minlength=width).unique()) > 1:
        return None
    return positions.reshape(width, -1)


@torch.no_grad()
def _failing(model: nn.Module, groups: list[ChannelGroup], probe: Probe) -> list[ChannelGroup]:
    """Torch-Pruning takes every unknown operator for element-wise, so try a cut and check the result."""
    if not groups:
        return []
    kept = {group: torch.arange(1, group.width) for group in groups}
    removed, silenced = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
    try:
        cut(removed, kept)
        silence(silenced, kept)
        reference = silenced(probe.example)
        expected, found = probe.signal(reference, reference), probe.signal(removed(probe.example), reference)
        # TF32 convolutions round at about 1e-3.
        tolerance = 5e-3 if found.is_cuda else 1e-4
        if found.shape == expected.shape and (found - expected).norm() <= tolerance * expected.norm():
            return []
    except (RuntimeError, IndexError, ValueError, AssertionError):
        pass
    if len(groups) == 1:
        return groups
    half = len(groups) // 2
    return _failing(model, groups[:half], probe) + _failing(model, groups[half:], probe)
