"""From a stored graph to the one that a session runs."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from facekit.core.card import ModelCard
from facekit.core.errors import FacekitError
from facekit.runtime.int8.floats import back_to_floats
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import image_input
from facekit.runtime.rewrites.table import apply_rewrites, undo_rewrites


def plain_graph(model: ModelFile, int8: bool = False) -> onnx.ModelProto:
    """The model's ordinary layers, whichever runtime it was exported for. In floats, unless `int8`."""
    graph = model.parse()
    if model.card.quantised and not int8:
        back_to_floats(graph)
    undo_rewrites(graph)
    return graph


def prepare_graph(model: ModelFile, int8: bool, rewrites: Collection[str]) -> onnx.ModelProto:
    graph = plain_graph(model, int8)
    try:
        apply_rewrites(graph, rewrites)
        _take_pixels(graph, model.card)
    except ValueError as error:
        raise FacekitError(f"{model.source}: {error}") from error
    return graph


def _take_pixels(model: onnx.ModelProto, card: ModelCard) -> None:
    image, graph = image_input(model), model.graph
    mean, std = card.scaling
    steps: list[tuple[str, np.ndarray | None, dict[str, Any]]] = [("Cast", None, {"to": onnx.TensorProto.FLOAT})]
    by_channel = np.ptp(mean) or np.ptp(std)
    steps += [("Sub", mean, {})] if mean.any() else []
    steps += [("Mul", 1 / std, {})] if (std != 1).any() else []
    # Last where it can be, since OpenVINO then merges it with its own change of layout.
    steps.insert(1 if by_channel else len(steps), ("Transpose", None, {"perm": [0, 3, 1, 2]}))
    names = [*(f"facekit.pixels.{index}" for index in range(len(steps))), image.name]
    for index, (operator, operand, attributes) in enumerate(steps):
        inputs = [names[index]]
        if operand is not None:
            inputs.append(f"facekit.{operator}")
            operand = operand.reshape(1, 3, 1, 1) if by_channel else np.array(operand[0])
            graph.initializer.append(numpy_helper.from_array(operand, inputs[1]))
        graph.node.insert(index, helper.make_node(operator, inputs, [names[index + 1]], **attributes))
    shape = ["batch", *(card.input_size or ("height", "width")), 3]
    image.CopyFrom(helper.make_tensor_value_info(names[0], onnx.TensorProto.UINT8, shape))
