"""Undoing quantisation, for machines on which int8 is slow or wrong."""

import onnx

from facekit.runtime.constants import fold_constants
from facekit.runtime.rewrites.editor import Editor, attributes, per_channel

# What ONNX Runtime's quantiser adds to the name of a weight.
_SUFFIX = "_DequantizeLinear_Output"


def back_to_floats(model: onnx.ModelProto) -> None:
    """The weights keep their rounding, and get back the names by which layers are known."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [name.replace(f"weight{_SUFFIX}", "weight") for name in names]
    # Left to OpenVINO, this now and then gives wrong weights when several streams start together.
    fold_constants(model)
    Editor(model).sweep(_skip_rounding)
    Editor(model).sweep(_fold_balance)


def _skip_rounding(editor: Editor, node: onnx.NodeProto) -> bool:
    rounding = node.op_type == "DequantizeLinear" and editor.producer(node.input[0], "QuantizeLinear", private=False)
    if rounding:
        editor.replace_with(node, rounding.input[0])
    return bool(rounding)


def _fold_balance(editor: Editor, node: onnx.NodeProto) -> bool:
    """Put a scale on a convolution's input channels back into its weights."""
    balance = editor.producer(node.input[0], "Mul") if node.op_type == "Conv" else None
    if not balance or (weights := editor.constant(node.input[1])) is None:
        return False
    groups = attributes(node).get("group", 1)
    if (scale := per_channel(editor.constant(balance.input[1]), groups * weights.shape[1], weights.ndim)) is None:
        return False
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    editor.set_input(node, 1, (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weights.shape))
    node.input[0] = balance.input[0]
    editor.keep(node)
    return True
