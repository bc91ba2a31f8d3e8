"""Edits that make a stored graph take raw pixels."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from facekit.core.card import ModelCard
from facekit.core.errors import FacekitError
from facekit.runtime.onnx_shapes import drop_unused, image_input


def prepare_graph(model: onnx.ModelProto, card: ModelCard, precision: str, source: str) -> onnx.ModelProto:
    try:
        image = image_input(model)
    except ValueError as error:
        raise FacekitError(f"{source}: {error}") from error
    graph = model.graph
    if card.quantised and precision != "int8":
        _back_to_floats(graph)
    steps: list[tuple[str, float | None, dict[str, Any]]] = [
        ("Cast", None, {"to": onnx.TensorProto.FLOAT}),
        ("Transpose", None, {"perm": [0, 3, 1, 2]}),
    ]
    steps += [("Sub", card.mean, {})] if card.mean else []
    steps += [("Mul", 1 / card.std, {})] if card.std != 1 else []
    names = [*(f"facekit.pixels.{index}" for index in range(len(steps))), image.name]
    for index, (operator, operand, attributes) in enumerate(steps):
        inputs = [names[index]]
        if operand is not None:
            inputs.append(f"facekit.{operator}")
            graph.initializer.append(numpy_helper.from_array(np.array(operand, np.float32), inputs[1]))
        graph.node.insert(index, helper.make_node(operator, inputs, [names[index + 1]], **attributes))
    shape = ["batch", *(card.input_size or ("height", "width")), 3]
    image.CopyFrom(helper.make_tensor_value_info(names[0], onnx.TensorProto.UINT8, shape))
    return model


def _back_to_floats(graph: onnx.GraphProto) -> None:
    """Undo any quantisation, for machines on which int8 is slow."""
    from onnx.reference import ReferenceEvaluator

    stored = {tensor.name: tensor for tensor in graph.initializer}
    unquantised = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in unquantised:
            node.CopyFrom(helper.make_node("Identity", [unquantised[node.input[0]]], node.output))
        elif node.op_type == "DequantizeLinear" and all(name in stored for name in node.input):
            # Left to OpenVINO, this now and then gives wrong weights when several streams start together.
            feeds = {name: numpy_helper.to_array(stored[name]) for name in node.input}
            weights: Any = ReferenceEvaluator(node).run(None, feeds)
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=numpy_helper.from_array(weights[0])))
    drop_unused(graph)
