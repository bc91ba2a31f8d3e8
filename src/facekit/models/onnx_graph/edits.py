"""Nodes that a cut puts into a graph.

A cut may also give `ratios` to a node that gives or takes a shape: a numerator and a denominator for each entry.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Node = dict[str, Any]

# Their last input is the shape of their result.
SHAPED = ("Reshape", "Expand", "Resize")
_POSITIONS = ".positions"


def plain_node(op: str, inputs: list[str], result: str, **attributes: Any) -> Node:
    return {"op": op, "inputs": inputs, "outputs": [result], "attributes": attributes}


def slice_node(source: str, result: str, opset: int, **settings: list[int]) -> tuple[Node, dict[str, Tensor]]:
    """The node, and the constants that it reads. The settings are `starts`, `ends` and `axes`, in this order."""
    if opset < 10:
        return plain_node("Slice", [source], result, **settings), {}
    constants = {f"{result}.{key}": torch.tensor(value) for key, value in settings.items()}
    return plain_node("Slice", [source, *constants], result), constants


def pick_node(source: str, result: str, axis: int, positions: Tensor, opset: int) -> tuple[Node, dict[str, Tensor]]:
    if (positions.diff() == 1).all():
        return slice_node(source, result, opset, starts=[int(positions[0])], ends=[int(positions[-1]) + 1], axes=[axis])
    name = result + _POSITIONS
    return plain_node("Gather", [source, name], result, axis=axis), {name: positions}


def scaled(shape: Tensor, node: Node) -> Tensor:
    times, over = shape.new_tensor(node["ratios"]).T
    return shape * times // over


def for_export(nodes: list[Node], constants: dict[str, Tensor]) -> Iterator[Node]:
    """The nodes in a form that every runtime takes. It adds to `constants`."""
    unsliced = {name for node in nodes if node["op"] != "Slice" for name in node["inputs"]}
    for node in nodes:
        result = node["outputs"][0]
        if "ratios" in node:
            yield from _with_ratios_applied(node, constants)
        elif node["op"] == "Gather" and node["inputs"][1] == result + _POSITIONS and result in unsliced:
            yield from _in_halves(node, constants)
        else:
            yield node


def _in_halves(node: Node, constants: dict[str, Tensor]) -> list[Node]:
    """OpenVINO 2026.5 folds a Gather of all the channels into the next convolutions, and gets wrong results."""
    (source, positions), (result,) = node["inputs"], node["outputs"]
    names = [f"{result}.first", f"{result}.second"]
    constants |= zip((f"{name}.half" for name in names), constants[positions].chunk(2), strict=True)
    halves = [node | {"inputs": [source, f"{name}.half"], "outputs": [name]} for name in names]
    return [*halves, plain_node("Concat", names, result, **node["attributes"])]


def _with_ratios_applied(node: Node, constants: dict[str, Tensor]) -> list[Node]:
    result, shape = node["outputs"][0], node["inputs"][-1]
    if node["op"] != "Shape" and shape in constants:
        constants[f"{result}.shape"] = scaled(constants[shape], node)
        return [node | {"inputs": [*node["inputs"][:-1], f"{result}.shape"]}]
    times, over, given, product, wanted = (f"{result}.{x}" for x in ("times", "over", "given", "product", "shape"))
    constants |= zip((times, over), torch.tensor(node["ratios"]).T, strict=True)

    def scaling(source: str, target: str) -> list[Node]:
        return [plain_node("Mul", [source, times], product), plain_node("Div", [product, over], target)]

    if node["op"] == "Shape":
        return [node | {"outputs": [given]}, *scaling(given, result)]
    return [*scaling(shape, wanted), node | {"inputs": [*node["inputs"][:-1], wanted]}]
