"""Narrow convolutions that read the same map, as one.

A runtime computes output channels in blocks of 8 or 16, so a detector's 2 scores take as long as its 8 box values.
There is nothing to undo: the result is an ordinary layer and its slices.
"""

import itertools
from collections import defaultdict

import numpy as np
import onnx

from facekit.runtime.onnx_shapes import opset_of
from facekit.runtime.rewrites.editor import Editor, attributes

# Wider layers waste little of their last block.
NARROW = 32
# Before this opset, Slice takes its limits as attributes.
OPSET = 10


def merge_siblings(model: onnx.ModelProto) -> bool:
    editor, families = Editor(model), defaultdict(list)
    for node in model.graph.node:
        layer = editor.layer(node) if node.op_type == "Conv" and not node.domain else None
        if layer and len(layer[0]) < NARROW and attributes(node).get("group", 1) == 1:
            family = node.input[0], layer[0].shape[1:], repr(sorted(attributes(node).items()))
            families[family].append((node.name, node.output[0], *layer))
    members = {member[1]: family for family in families.values() if len(family) > 1 for member in family}

    def rule(editor: Editor, node: onnx.NodeProto) -> bool:
        if (family := members.get(node.output[0])) and family[0][1] == node.output[0]:
            names, outputs, weights, biases = zip(*family, strict=True)
            sizes = [len(x) for x in weights]
            # A profile gives the time of them all to the widest.
            name = names[np.argmax(sizes)]
            inputs = node.input[0], np.concatenate(weights), np.concatenate(biases)
            merged = editor.add("Conv", *inputs, name=name, **attributes(node))
            for output, (start, end) in zip(outputs, itertools.pairwise(np.cumsum([0, *sizes])), strict=True):
                limits = (np.array([x], np.int64) for x in (start, end, 1))
                editor.add("Slice", merged, *limits, output=output)
        return family is not None

    return bool(members) and opset_of(model) >= OPSET and editor.sweep(rule)
