"""Cheaper operators in place of dear ones, in an imported graph.

On a large map, a runtime can spend longer on an activation or a normalisation than on the layer beside it. GELU becomes
ReLU and PReLU gets one slope, since runtimes compute both inside the layer before them. A LayerNorm goes. The
linear map that best restores the old values is folded into a neighbouring layer.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from facekit.models.onnx_graph.edits import Node, plain_node
from facekit.models.onnx_graph.module import OnnxGraph, run_node
from facekit.pruning.graph.layers import Layer, Weighted, add_bias, is_depthwise, is_masked, weighted
from facekit.pruning.probe import evaluating
from facekit.runtime.rewrites.pointwise import TO_FIRST, TO_LAST

CHEAPER = {"Gelu": "Relu", "PRelu": "LeakyRelu", "LayerNormalization": "Identity"}
# ReLU comes closest to GELU with its bend this far below zero.
GELU_BEND = 0.2
MAX_ROWS = 16384


@dataclass(frozen=True)
class Swap:
    """It stays valid in a model that has since lost channels or rows. One whose block has gone does nothing."""

    op: str
    # The node's output.
    value: str
    # The last layer before the node, in whose time a profile counts the node's.
    after: str
    # The layer that takes the correction: the node's only reader, or else `after`.
    host: str


def possible_swaps(model: nn.Module, layers: list[Layer]) -> list[Swap]:
    if not isinstance(model, OnnxGraph):
        return []
    names, swaps, last = {layer.name for layer in layers}, [], None
    for node in model.nodes:
        if node.get("layer") in names:
            last = node["layer"]
        elif last and (host := _host(model, node, last)):
            swaps.append(Swap(node["op"], node["outputs"][0], last, host))
    return swaps


def _host(model: OnnxGraph, node: Node, last: str) -> str | None:
    maker, reader = weighted(model, last), _only_reader(model, node)
    fed = _only_reader(model, next(x for x in model.nodes if x.get("layer") == last))
    if node.get("kind") == "LayerNorm":
        dense = isinstance(maker, nn.Conv2d) and maker.groups == 1 and not is_masked(maker)
        return (
            _correctable(model, _past_transpose(model, reader, TO_FIRST), nn.Conv2d)
            or _correctable(model, reader, nn.Linear)
            or (last if dense and _past_transpose(model, fed, TO_LAST) is node else None)
        )
    if node.get("kind") == "PReLU" and node["attributes"]["rank"] == 4:
        return _correctable(model, reader, nn.Conv2d)
    return _correctable(model, reader, type(maker)) if node["op"] == "Gelu" and fed is node else None


def _only_reader(model: OnnxGraph, node: Node) -> Node | None:
    readers = [x for x in model.nodes if node["outputs"][0] in x["inputs"]]
    return readers[0] if len(readers) == 1 and node["outputs"][0] not in model.results else None


def _past_transpose(model: OnnxGraph, node: Node | None, order: list[int]) -> Node | None:
    is_transpose = node and node["op"] == "Transpose" and node["attributes"].get("perm") == order
    return _only_reader(model, node) if node and is_transpose else None


def _correctable(model: OnnxGraph, node: Node | None, kind: type[Weighted]) -> str | None:
    """The node's layer, if it is of this kind and a linear map of its inputs can be folded into it."""
    if not node or node.get("kind") != kind.__name__:
        return None
    layer = weighted(model, node["layer"])
    ungrouped = is_depthwise(layer) or getattr(layer, "groups", 1) == 1
    return node["layer"] if ungrouped and not is_masked(layer) else None


@torch.no_grad()
def swapped(model: nn.Module, swaps: Collection[Swap], batches: Sequence[Tensor]) -> nn.Module:
    """A copy, with the corrections fitted on these inputs."""
    if not swaps:
        return model
    child = copy.deepcopy(model)
    assert isinstance(child, OnnxGraph)
    by_value = {swap.value: swap for swap in swaps}
    cheaper = {x["outputs"][0]: _cheaper(child, x) for x in child.nodes if x["outputs"][0] in by_value}
    rows: dict[str, list[Tensor]] = defaultdict(list)

    def see(node: Node, inputs: list[Any], result: Any) -> Any:
        if (value := node["outputs"][0]) in cheaper:
            host = weighted(child, by_value[value].host)
            axis = -1 if node["op"] == "LayerNormalization" or isinstance(host, nn.Linear) else 1
            old = [x.movedim(axis, -1).flatten(0, -2) for x in (inputs[0], result)]
            chosen = torch.randperm(len(old[0]))[: MAX_ROWS // len(batches)]
            source = old[0][chosen] + (GELU_BEND if node["op"] == "Gelu" else 0)
            rows[value].append(torch.stack([run_node(cheaper[value], child.opset, [source]), old[1][chosen]]))
        return result

    with evaluating(child):
        for images in batches:
            child(images, see)
    for value in cheaper:
        swap, host = by_value[value], weighted(child, by_value[value].host)
        new, old = torch.cat(rows.pop(value), 1)
        matrix, shift = _regress(new, old, by_channel=is_depthwise(host))
        (_correct_outputs if swap.host == swap.after else _correct_inputs)(host, matrix, shift)
        if swap.op == "Gelu":
            add_bias(maker := weighted(child, swap.after), maker.weight.new_full([len(maker.weight)], GELU_BEND))
    child.rewire([cheaper.get(node["outputs"][0], node) for node in child.nodes], {})
    return child


def swaps_made(parent: nn.Module, child: nn.Module) -> Counter[str]:
    """How many of each of the parent's operators were replaced."""
    if not (isinstance(parent, OnnxGraph) and isinstance(child, OnnxGraph)):
        return Counter()
    now = {node["outputs"][0]: node["op"] for node in child.nodes}
    return Counter(x["op"] for x in parent.nodes if x["op"] in CHEAPER and now.get(x["outputs"][0]) == CHEAPER[x["op"]])


def _cheaper(model: OnnxGraph, node: Node) -> Node:
    cheaper = plain_node(CHEAPER[node["op"]], node["inputs"], node["outputs"][0])
    if node["op"] == "PRelu":
        cheaper["attributes"]["alpha"] = float(model.get_parameter(f"{node['layer']}.weight").median())
    return cheaper


def _regress(new: Tensor, old: Tensor, by_channel: bool) -> tuple[Tensor, Tensor]:
    """`new @ matrix + shift` comes closest to `old`."""
    centred = new - new.mean(0)
    gram, cross = (x.cpu().double() for x in (centred.T @ centred, centred.T @ old))
    # With few rows for each channel, or none that differ, the channels are better corrected each by itself.
    own = cross.diagonal() / (gram.diagonal() + 1e-12)
    ridge = (1e-4 + 0.1 * (len(gram) / len(new)) ** 2) * gram.diagonal() + 1e-9
    matrix = own.diag() if by_channel else torch.linalg.solve(gram + ridge.diag(), cross + (ridge * own).diag())
    matrix = matrix.to(new)
    return matrix, old.mean(0) - new.mean(0) @ matrix


def _correct_inputs(layer: Weighted, matrix: Tensor, shift: Tensor) -> None:
    if is_depthwise(layer):
        added = shift * layer.weight.sum((1, 2, 3))
        layer.weight *= matrix.diagonal().view(-1, 1, 1, 1)
    else:
        added = torch.einsum("i,oi...->o", shift, layer.weight)
        layer.weight.copy_(torch.einsum("ki,oi...->ok...", matrix, layer.weight))
    add_bias(layer, added)


def _correct_outputs(layer: Weighted, matrix: Tensor, shift: Tensor) -> None:
    layer.weight.copy_(torch.einsum("ok,o...->k...", matrix, layer.weight))
    layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias @ matrix + shift)
