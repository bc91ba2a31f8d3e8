"""The nodes of an ONNX graph that spell out a number of channels, and their correction after a cut.

An exporter works out shapes with arithmetic of its own, such as a head's width from the stream's. That arithmetic is
left alone: a Shape goes on giving the uncut sizes, and each shape that is built from them is scaled as it is used.
"""

from collections.abc import Iterator
from fractions import Fraction

import torch
from torch import Tensor

from facekit.models.onnx_graph.edits import SHAPED, Node, pick_node
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.pruning.graph.members import Mention, mention_after
from facekit.pruning.graph.tape import Step, Tape, Value


def spelling_steps(tape: Tape) -> Iterator[tuple[Step, Value, Value]]:
    """The steps that read a shape or are given one, each with that shape and the value that has it."""
    for step in tape.steps:
        if step.kind == "Shape":
            yield step, step.outputs[0], step.inputs[0]
        elif step.kind in SHAPED:
            yield step, step.inputs[-1], step.outputs[0]


def spelled_entry(tape: Tape, step: Step, axis: int) -> int | None:
    """The entry of the step's shape that stands for an axis, if it matters. Both count from the end."""
    if step.kind != "Shape":
        shape = step.inputs[-1].constant
        spelled = shape is not None and shape.dtype == torch.int64 and len(shape) >= -axis
        # 0 and -1 follow by themselves.
        return axis if spelled and shape is not None and shape[axis] > 1 else None
    settings, sizes = step.node["attributes"], step.outputs[0].constant
    axes = range(-len(step.inputs[0].shape), 0)[settings.get("start") : settings.get("end")]
    if axis not in axes or sizes is None:
        return None
    other, entry = sizes.clone(), axes.index(axis) - len(axes)
    other[entry] += 1
    for reader in tape.readers[step.outputs[0]]:
        # Most only take the batch or the height.
        if reader.kind not in ("Gather", "Slice") or reader.inputs[0] is not step.outputs[0]:
            return entry
        settings = [value.constant for value in reader.inputs[1:]]
        if not reader.redo(other, *settings)[0].equal(reader.redo(sizes, *settings)[0]):
            return entry
    return None


def correct_nodes(graph: OnnxGraph, lost: list[tuple[Mention, Tensor]]) -> None:
    """`lost` has the positions that go from each mention."""
    by_result = {mention.layer: (mention, gone) for mention, gone in lost}
    nodes: list[Node] = []
    constants: dict[str, Tensor] = {}
    for node in graph.nodes:
        changes = [by_result[name] for name in node["outputs"] if name in by_result]
        if not changes:
            nodes.append(node)
        for mention, gone in changes:
            after = mention_after(mention, gone)
            if after.taken is None:
                ratios = list(node.get("ratios", [(1, 1)] * mention.entries))
                ratio = Fraction(after.size, mention.size) ** (-1 if node["op"] == "Shape" else 1)
                ratios[after.axis] = (ratio * Fraction(*ratios[after.axis])).as_integer_ratio()
                nodes.append(node | {"ratios": ratios})
            else:
                pick, settings = pick_node(
                    after.source, after.layer, graph.opset, graph.constants, after.axis, after.taken
                )
                nodes.append(pick)
                constants |= settings
    graph.rewire(nodes, constants)
