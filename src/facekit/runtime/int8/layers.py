"""Finding a graph's weighted layers, and writing them in ONNX's quantise-dequantise form."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from facekit.runtime.int8.rounding import Rounding
from facekit.runtime.onnx_shapes import layer_name
from facekit.runtime.rewrites.editor import Editor, attributes, per_channel, varying


@dataclass(frozen=True)
class Layer:
    name: str
    input: str
    # Where its input has its channels.
    axis: int
    # [groups, outputs in a group, inputs in a group, kernel].
    weights: np.ndarray

    @property
    def light(self) -> bool:
        """Whether it is anything but a 1x1 convolution over all channels, which is where int8 gains most."""
        return self.axis != 1 or self.weights.shape[0] * self.weights.shape[3] > 1


def gemm_to_convolution(model: onnx.ModelProto) -> None:
    """On AVX2, OpenVINO runs a large 8-bit linear layer twice as fast when it is written as a 1x1 convolution."""

    def rule(editor: Editor, node: onnx.NodeProto) -> bool:
        settings = attributes(node)
        if node.op_type != "Gemm" or settings.get("transA") or (matrix := editor.constant(node.input[1])) is None:
            return False
        rows = settings.get("alpha", 1) * (matrix if settings.get("transB") else matrix.T)
        stored = editor.constant(node.input[2]) if any(node.input[2:]) else np.zeros(1)
        if (bias := per_channel(stored, len(rows), rank=2)) is None:
            return False
        source = editor.add("Reshape", node.input[0], np.array([0, -1, 1, 1], np.int64))
        weights, bias = editor.weight(rows[..., None, None], node.input[1]), settings.get("beta", 1) * bias
        editor.add("Flatten", editor.add("Conv", source, weights, bias, name=node.name), output=node.output[0])
        return True

    Editor(model).sweep(rule)


def find_layers(model: onnx.ModelProto) -> dict[str, Layer]:
    """The convolutions and matrix products that can be quantised, by the names of their outputs."""
    editor, from_pixels, layers = Editor(model), varying(model.graph), {}
    for node in model.graph.node:
        if node.op_type not in ("Conv", "MatMul") or node.input[0] not in from_pixels:
            continue
        convolution, found = node.op_type == "Conv", editor.layer(node)
        if found and found[0].ndim == (4 if convolution else 2):
            rows, groups = found[0] if convolution else found[0].T, attributes(node).get("group", 1)
            weights = rows.reshape(groups, len(rows) // groups, rows.shape[1], -1)
            layers[node.output[0]] = Layer(layer_name(node), node.input[0], 1 if convolution else -1, weights)
    return layers


def with_roundings(model: onnx.ModelProto, roundings: Mapping[str, Rounding]) -> onnx.ModelProto:
    """A copy in which these layers are in 8 bits. Their outputs stay floats, so that activations fuse into them."""

    def rule(editor: Editor, node: onnx.NodeProto) -> bool:
        if node.output[0] in roundings:
            _write(editor, node, roundings[node.output[0]])
        return node.output[0] in roundings

    result = onnx.ModelProto()
    result.CopyFrom(model)
    if not Editor(result).sweep(rule) and roundings:
        raise ValueError("it has branches or loops")
    return result


def _write(editor: Editor, node: onnx.NodeProto, rounding: Rounding) -> None:
    layer, convolution = editor.layer(node), node.op_type == "Conv"
    assert layer
    floats, bias = layer
    balance = rounding.balance.reshape((-1, 1, 1) if convolution else -1)
    grid = np.array(rounding.step), np.array(rounding.zero, np.uint8)
    folded = convolution and _scale_at_source(editor, node.input[0], rounding.balance)
    balanced = node.input[0] if folded else editor.add("Mul", node.input[0], balance)
    rounded = editor.add("QuantizeLinear", balanced, *grid)
    source = editor.add("DequantizeLinear", rounded, *grid)
    whole = rounding.weights.reshape(floats.shape) if convolution else rounding.weights[0, :, :, 0].T
    zeros = np.zeros(len(rounding.weight_steps), np.int8)
    # Under the name of the float weights, by which the layer is known.
    name, axis = editor.release(node.input[1]), 0 if convolution else 1
    weights = editor.add("DequantizeLinear", whole, rounding.weight_steps, zeros, output=name, axis=axis)
    if convolution:
        bias = bias + rounding.correction
        editor.add("Conv", source, weights, bias, output=node.output[0], name=node.name, **attributes(node))
    else:
        product = editor.add("MatMul", source, weights, name=node.name)
        editor.add("Add", product, rounding.correction, output=node.output[0])


def _scale_at_source(editor: Editor, value: str, scale: np.ndarray) -> bool:
    """A positive scale passes through these activations into the int8 convolution before them, where it is free."""
    activation = editor.producer(value, "Relu", "PRelu", "LeakyRelu")
    convolution = activation and editor.producer(activation.input[0], "Conv")
    weights = convolution and editor.producer(convolution.input[1], "DequantizeLinear")
    if not convolution or not weights:
        return False
    for node, index in ((weights, 1), (convolution, 2)):
        editor.set_input(node, index, editor.constant(node.input[index]) * scale)
    return True
