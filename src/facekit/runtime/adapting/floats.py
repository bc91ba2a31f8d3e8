"""A graph in any precision as one in float32, which every runtime runs and torch can train."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from facekit.runtime.constants import add_constant, fold_constants
from facekit.runtime.onnx_file import messages
from facekit.runtime.onnx_shapes import drop_unused, image_input, opset_of

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_QUANTISED = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4)
_FLOAT_LAYERS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def to_floats(model: onnx.ModelProto) -> None:
    """A graph that is in float32 already stays exactly as it is."""
    stored_types = {tensor.data_type for tensor in messages(model, TensorProto)}
    pixels = image_input(model).type.tensor_type
    if pixels.elem_type == TensorProto.FLOAT and stored_types.isdisjoint(_OTHER_FLOATS + _QUANTISED):
        return
    pixels.elem_type = TensorProto.FLOAT
    del model.graph.value_info[:]
    _retype(model)
    fold_constants(model)
    _undo_static_quantisation(model)
    _undo_dynamic_quantisation(model.graph)
    _drop_idle_nodes(model)


def _retype(model: onnx.ModelProto) -> None:
    for tensor in messages(model, TensorProto):
        if tensor.data_type in _OTHER_FLOATS:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for declared in messages(model, onnx.TypeProto.Tensor):
        if declared.elem_type in _OTHER_FLOATS:
            declared.elem_type = TensorProto.FLOAT
    for attribute in messages(model, onnx.AttributeProto):
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT


def _undo_static_quantisation(model: onnx.ModelProto) -> None:
    """Remove each rounding of an activation: a QuantizeLinear that a DequantizeLinear follows."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    roundings = {node.output[0]: node for node in graph.node if node.op_type == "QuantizeLinear"}
    for node in graph.node:
        if node.op_type != "DequantizeLinear" or node.input[0] not in roundings:
            continue
        source, *settings = filter(None, roundings[node.input[0]].input)
        if not all(name in stored for name in settings):
            continue
        scale, zero, *_ = *(numpy_helper.to_array(stored[name]) for name in settings), np.uint8(0)
        levels = np.iinfo(zero.dtype)
        if scale.size > 1 or zero != levels.min:
            node.CopyFrom(helper.make_node("Identity", [source], node.output))
            continue
        # Quantisers delete a ReLU or ReLU6 whose work this range does.
        limits = {"min": 0.0, "max": scale.item() * (levels.max - levels.min)}
        if opset_of(model) < 11:
            node.CopyFrom(helper.make_node("Clip", [source], node.output, min=limits["min"], max=limits["max"]))
        else:
            names = [add_constant(graph, f"{node.output[0]}.{key}", np.float32(x)) for key, x in limits.items()]
            node.CopyFrom(helper.make_node("Clip", [source, *names], node.output))


def _undo_dynamic_quantisation(graph: onnx.GraphProto) -> None:
    """ONNX Runtime writes such a layer as Cast(IntegerLayer(rounded input)) * (input's scale * weights' scale)."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}

    def maker(name: str, *operators: str) -> onnx.NodeProto | None:
        return makers[name] if name in makers and makers[name].op_type in operators else None

    for node in graph.node:
        if not (
            node.op_type == "Mul"
            and (cast := maker(node.input[0], "Cast"))
            and (layer := maker(cast.input[0], *_FLOAT_LAYERS))
            and (rounding := maker(layer.input[0], "DynamicQuantizeLinear"))
            and (scales := maker(node.input[1], "Mul"))
            and len(layer.input) == 4
            and all(name in stored for name in (layer.input[1], layer.input[3], scales.input[1]))
        ):
            continue
        levels, zero, scale = (
            numpy_helper.to_array(stored[name]).astype(np.float32)
            for name in (layer.input[1], layer.input[3], scales.input[1])
        )
        by_filter = (-1, *[1] * (levels.ndim - 1)) if layer.op_type == "ConvInteger" else (-1,)
        weights = (levels - zero.reshape(by_filter)) * scale.reshape(by_filter)
        inputs = [rounding.input[0], add_constant(graph, f"{layer.name or layer.output[0]}.weight", weights)]
        node.CopyFrom(helper.make_node(_FLOAT_LAYERS[layer.op_type], inputs, node.output, layer.name))
        node.attribute.extend(layer.attribute)


def _drop_idle_nodes(model: onnx.ModelProto) -> None:
    """Identities, and the casts from float32 to float32 that a change of precision leaves."""
    graph, inferred = model.graph, onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*inferred.input, *inferred.value_info)}
    sources: dict[str, str] = {}
    for node in graph.node:
        node.input[:] = [sources.get(name, name) for name in node.input]
        if node.op_type == "Identity" or (
            node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == types.get(node.input[0])
        ):
            sources[node.output[0]] = node.input[0]
    drop_unused(graph)
