"""Folding what scales or shifts each channel into the convolution before it."""

import numpy as np
import onnx

from facekit.runtime.rewrites.editor import Editor, attributes, per_channel


def fold_into_convolutions(model: onnx.ModelProto) -> bool:
    """BatchNorm, and Add or Mul by a constant: `s * (W x + b) + t` is `(s W) x + (s b + t)`."""
    return Editor(model).sweep(_fold)


def _fold(editor: Editor, node: onnx.NodeProto) -> bool:
    if node.op_type not in ("BatchNormalization", "Add", "Mul") or len(node.output) > 1:
        return False
    source, *operands = sorted(node.input, key=lambda name: editor.constant(name) is not None)
    convolution = editor.producer(source, "Conv")
    values = [value for name in operands if (value := editor.constant(name)) is not None]
    if not convolution or len(values) < len(operands) or not (layer := editor.layer(convolution)):
        return False
    weights, bias = layer
    if node.op_type == "BatchNormalization":
        gain, shift, mean, variance = values
        scale = gain / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
        bias = (bias - mean) * scale + shift
    elif (operand := per_channel(values[0], len(weights), weights.ndim)) is None:
        return False
    elif node.op_type == "Mul":
        scale, bias = operand, bias * operand
    else:
        scale, bias = np.ones_like(bias), bias + operand
    editor.set_input(convolution, 1, (weights.T * scale).T)
    editor.set_input(convolution, 2, bias)
    editor.take_over(convolution, node.output[0])
    return True
