"""Nodes that a cut puts into a graph.

A cut may also give `ratios` to a node that gives or takes a shape: a numerator and a denominator for each entry.
"""

import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

Node = dict[str, Any]

# Their last input is the shape of their result.
SHAPED = ("Reshape", "Expand", "Resize")


def plain_node(op: str, inputs: list[str], result: str, **attributes: Any) -> Node:
    return {"op": op, "inputs": inputs, "outputs": [result], "attributes": attributes}


def unused_names(stem: str, kinds: Iterable[str], taken: Container[str]) -> list[str]:
    """A file that was pruned before has such names already."""
    options = ([f"{stem}.{kind}{number or ''}" for kind in kinds] for number in itertools.count())
    return next(names for names in options if not any(name in taken for name in names))


def slice_node(
    source: str, result: str, opset: int, taken: Container[str], **settings: list[int]
) -> tuple[Node, dict[str, Tensor]]:
    """The node, and the constants that it reads. The settings are `starts`, `ends` and `axes`, in this order."""
    if opset < 10:
        return plain_node("Slice", [source], result, **settings), {}
    constants = dict(zip(unused_names(result, settings, taken), map(torch.tensor, settings.values()), strict=True))
    return plain_node("Slice", [source, *constants], result), constants


def pick_node(
    source: str, result: str, opset: int, taken: Container[str], axis: int, positions: Tensor
) -> tuple[Node, dict[str, Tensor]]:
    if (positions.diff() == 1).all():
        first, last = positions[[0, -1]].tolist()
        return slice_node(source, result, opset, taken, starts=[first], ends=[last + 1], axes=[axis])
    (name,) = unused_names(result, ["positions"], taken)
    return plain_node("Gather", [source, name], result, axis=axis) | {"picked": True}, {name: positions}


def scaled(shape: Tensor, node: Node) -> Tensor:
    times, over = shape.new_tensor(node["ratios"]).T
    return shape * times // over


def for_export(nodes: list[Node], constants: dict[str, Tensor]) -> Iterator[Node]:
    """The nodes in a form that every runtime takes. It adds to `constants`."""
    unsliced = {name for node in nodes if node["op"] != "Slice" for name in node["inputs"]}
    taken = {*constants, *(name for node in nodes for name in node["outputs"])}
    for node in nodes:
        if "ratios" in node:
            yield from _with_ratios_applied(node, constants, taken)
        elif "picked" in node and node["outputs"][0] in unsliced:
            yield from _in_halves(node, constants, taken)
        else:
            yield node


def _in_halves(node: Node, constants: dict[str, Tensor], taken: set[str]) -> list[Node]:
    """OpenVINO 2026.5 folds a Gather of all the channels into the next convolutions, and gets wrong results."""
    source, positions, result = node["inputs"][0], constants[node["inputs"][1]], node["outputs"][0]
    if positions.max() >= len(positions):
        return [node]
    halves, indices = (unused_names(result, [f"first_{x}", f"second_{x}"], taken) for x in ("half", "positions"))
    constants |= zip(indices, positions.chunk(2), strict=True)
    gathers = [node | {"inputs": [source, x], "outputs": [half]} for x, half in zip(indices, halves, strict=True)]
    return [*gathers, plain_node("Concat", halves, result, **node["attributes"])]


def _with_ratios_applied(node: Node, constants: dict[str, Tensor], taken: set[str]) -> list[Node]:
    result, shape = node["outputs"][0], node["inputs"][-1]
    times, over, product, other = unused_names(result, ["times", "over", "product", "shape"], taken)

    def scaling(source: str, target: str) -> list[Node]:
        constants[times], constants[over] = torch.tensor(node["ratios"]).T
        return [plain_node("Mul", [source, times], product), plain_node("Div", [product, over], target)]

    if node["op"] == "Shape":
        return [node | {"outputs": [other]}, *scaling(other, result)]
    reshaped = node | {"inputs": [*node["inputs"][:-1], other]}
    if shape not in constants:
        return [*scaling(shape, other), reshaped]
    constants[other] = scaled(constants[shape], node)
    return [reshaped]
