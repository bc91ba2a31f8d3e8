"""Narrow convolutions that read the same map as one convolution and its slices, and back.

A runtime computes output channels in blocks of 8 or 16, so a detector's 2 scores take as long as its 8 box values.
The weights stay apart under their names, and the runtime joins them once, when it loads the graph.
"""

from collections import defaultdict

import numpy as np
import onnx

from facekit.runtime.onnx_shapes import opset_of
from facekit.runtime.rewrites.editor import Editor, attributes

# Wider layers waste little of their last block.
NARROW = 32
# Before this opset, Slice takes its limits as attributes.
OPSET = 10
SUFFIX = ".siblings"


def merge_siblings(model: onnx.ModelProto) -> bool:
    editor, families, widths = Editor(model), defaultdict(list), {}
    for node in model.graph.node:
        layer = editor.layer(node) if node.op_type == "Conv" and not node.domain else None
        if layer and len(layer[0]) < NARROW and attributes(node).get("group", 1) == 1:
            families[node.input[0], layer[0].shape[1:], repr(sorted(attributes(node).items()))].append(node)
            widths[node.output[0]] = len(layer[0])
    family_of = {node.output[0]: family for family in families.values() if len(family) > 1 for node in family}

    def rule(editor: Editor, node: onnx.NodeProto) -> bool:
        if (family := family_of.get(node.output[0])) and family[0].output == node.output:
            _merge(editor, family, [widths[member.output[0]] for member in family])
        return family is not None

    return bool(family_of) and opset_of(model) >= OPSET and editor.sweep(rule)


def _merge(editor: Editor, family: list[onnx.NodeProto], widths: list[int]) -> None:
    weights = [node.input[1] for node in family]
    biases = [x.input[2] if any(x.input[2:]) else np.zeros(width) for x, width in zip(family, widths, strict=True)]
    joined = (editor.add("Concat", *parts, axis=0) for parts in (weights, biases))
    # A profile gives the time of them all to the widest.
    widest = family[np.argmax(widths)]
    name = (widest.name or widest.output[0]) + SUFFIX
    merged = editor.add("Conv", widest.input[0], *joined, name=name, **attributes(widest))
    for node, width, end in zip(family, widths, np.cumsum(widths), strict=True):
        limits = (np.array([x], np.int64) for x in (end - width, end, 1))
        editor.add("Slice", merged, *limits, output=node.output[0], name=node.name)


def part_siblings(model: onnx.ModelProto) -> bool:
    def rule(editor: Editor, node: onnx.NodeProto) -> bool:
        merged = editor.producer(node.input[0], "Conv", private=False) if node.op_type == "Slice" else None
        if not merged or not merged.name.endswith(SUFFIX):
            return False
        joins = [join for name in merged.input[1:] if (join := editor.producer(name, "Concat"))]
        if len(joins) < 2:
            return False
        # Another tool may have reordered the nodes, so a slice is known by where it starts.
        starts = np.cumsum([0, *(len(x) for name in joins[1].input[:-1] if (x := editor.constant(name)) is not None)])
        places = [place for place, start in enumerate(starts) if editor.holds(node.input[1], start)]
        if not places:
            return False
        parts = [join.input[places[0]] for join in joins]
        editor.add("Conv", merged.input[0], *parts, output=node.output[0], name=node.name, **attributes(merged))
        return True

    return Editor(model).sweep(rule)
