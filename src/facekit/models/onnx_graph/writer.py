"""From an `OnnxGraph`, cut or not, straight back to ONNX. Nothing is traced, so free shapes stay free."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper
from torch import Tensor, nn

from facekit.models.onnx_graph.edits import for_export, slice_node
from facekit.models.onnx_graph.foreign import make_node
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.models.window import COLUMNS_BUFFER, ROWS_BUFFER, margins_of
from facekit.runtime.rewrites.gelu import operator_to_gelu


def write_graph(graph: OnnxGraph, input_shape: Sequence[int | str]) -> onnx.ModelProto:
    weights = {name: getattr(graph, buffer) for name, buffer in graph.constants.items()}
    nodes = []
    for node in for_export(graph.nodes, weights):
        if "layer" in node:
            nodes += _layer_nodes(node, getattr(graph, node["layer"]), graph.opset, weights)
        else:
            nodes.append(make_node(node))
    used = {name for node in nodes for name in node.input}
    weights = {name: tensor for name, tensor in weights.items() if name in used}
    proto = helper.make_graph(
        nodes,
        "facekit",
        [helper.make_tensor_value_info(graph.source, onnx.TensorProto.FLOAT, input_shape)],
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * rank)
            for name, rank in graph.results.items()
        ],
        [numpy_helper.from_array(tensor.detach().cpu().numpy(), name) for name, tensor in weights.items()],
    )
    opsets = [helper.make_opsetid("", graph.opset)]
    version = max(4, helper.find_min_ir_version_for(opsets))
    model = helper.make_model(proto, opset_imports=opsets, ir_version=version)
    operator_to_gelu(model)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    del model.graph.value_info[:]
    return model


def _layer_nodes(
    node: dict[str, Any], layer: nn.Module, opset: int, weights: dict[str, Tensor]
) -> list[onnx.NodeProto]:
    name, op, attributes = node["layer"], node["op"], dict(node["attributes"])
    state = layer.state_dict()
    for key in ("num_batches_tracked", ROWS_BUFFER, COLUMNS_BUFFER):
        state.pop(key, None)
    source, before = node["inputs"][0], []
    if any(margins := margins_of(layer)):
        starts, ends = [margins.top, margins.left], [-x or 2**31 - 1 for x in (margins.bottom, margins.right)]
        window, settings = slice_node(source, f"{source}.window", opset, weights, starts=starts, ends=ends, axes=[2, 3])
        weights |= settings
        source, before = window["outputs"][0], [make_node(window)]
    if isinstance(layer, nn.Conv2d):
        attributes |= {"group": layer.groups, "kernel_shape": layer.kernel_size}
    elif op == "Gemm":
        attributes = {"transB": 1}
    elif op == "MatMul":
        state["weight"] = state["weight"].T
    elif op == "PRelu":
        state["weight"] = state["weight"].reshape(-1, *[1] * (attributes.pop("rank") - 2))
    weights |= {f"{name}.{key}": tensor for key, tensor in state.items()}
    inputs = [source, *(f"{name}.{key}" for key in state)]
    if op == "MatMul" and "bias" in state:
        return [
            helper.make_node(op, inputs[:2], [f"{name}.product"], name),
            helper.make_node("Add", [f"{name}.product", inputs[2]], node["outputs"]),
        ]
    return [*before, helper.make_node(op, inputs, node["outputs"], name, **attributes)]
