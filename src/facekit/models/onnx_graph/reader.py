"""From an ONNX model to the arguments and weights of an `OnnxGraph`."""

import copy
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from facekit.models.onnx_graph.module import WIRING_BUFFER, OnnxGraph
from facekit.models.onnx_graph.windows import Attributes, Window
from facekit.runtime.constants import fold_constants
from facekit.runtime.onnx_shapes import STANDARD, dimensions, image_input, layer_name, opset_of, shapes_at, subgraphs
from facekit.runtime.rewrites.gelu import gelu_to_operator
from facekit.runtime.rewrites.table import undo_rewrites

Layer = tuple[str, dict[str, Any], dict[str, Tensor]]


def read_graph(model: onnx.ModelProto, input_shape: Sequence[int]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Raises NotImplementedError, naming the operator, for a graph that torch cannot run."""
    model = copy.deepcopy(model)
    undo_rewrites(model)
    fold_constants(model)
    shapes = shapes_at(model, input_shape)
    gelu_to_operator(model)
    opset, operations = opset_of(model), model.graph.node
    constants = {tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
    uses = Counter(name for node in operations for name in node.input)
    uses.update(output.name for output in model.graph.output)
    nodes: list[dict[str, Any]] = []
    state: dict[str, Tensor] = {}
    unbiased: dict[str, dict[str, Any]] = {}
    taken = {*dir(nn.Module()), *dir(OnnxGraph), "nodes", "source", "results", "opset", "constants", WIRING_BUFFER}
    for node in operations:
        if _absorb_bias(node, unbiased, constants, state):
            continue
        attributes = {attribute.name: _plain(_value(attribute)) for attribute in node.attribute}
        record: dict[str, Any] = {
            "op": node.op_type,
            "inputs": list(node.input),
            "outputs": list(node.output),
            "attributes": attributes,
        }
        if node.op_type == "Conv" and len(shapes[node.input[0]]) == 4:
            nodes += _pad_apart(record, shapes, constants, opset)
        layer = None
        if (
            any(node.input[1:])
            and not any(node.output[1:])
            and all(name in constants for name in node.input[1:] if name)
        ):
            weights = [constants[name] for name in node.input[1:] if name]
            layer = _layer(node.op_type, attributes, weights, len(shapes.get(node.input[0], [])))
        if layer:
            name = layer_name(node) or "layer"
            name = f"{name}_{len(nodes)}" if name in taken else name
            taken.add(name)
            record |= {"layer": name, "kind": layer[0], "arguments": layer[1], "inputs": record["inputs"][:1]}
            state |= {f"{name}.{key}": tensor for key, tensor in layer[2].items()}
            if layer[1].get("bias") is False and uses[node.output[0]] == 1:
                unbiased[node.output[0]] = record
        elif node.domain not in STANDARD or subgraphs(node) or re.match(r"QLinear|\w+Integer$", node.op_type):
            raise NotImplementedError(f"the operator {node.op_type}")
        nodes.append(record)
    used = dict.fromkeys(name for node in nodes for name in node["inputs"] if name in constants)
    state |= {f"constant_{index}": constants[name] for index, name in enumerate(used)}
    arguments = {
        "nodes": nodes,
        "constants": {
            name: {"shape": list(constants[name].shape), "dtype": str(constants[name].dtype).split(".")[1]}
            for name in used
        },
        "source": image_input(model).name,
        "results": {output.name: len(dimensions(output)) for output in model.graph.output},
        "opset": opset,
    }
    return arguments, state


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if not isinstance(value, onnx.TensorProto):
        return value
    return {
        "data_type": value.data_type,
        "dims": list(value.dims),
        "vals": numpy_helper.to_array(value).ravel().tolist(),
    }


def _pad_apart(
    record: dict[str, Any], shapes: dict[str, list[int]], constants: dict[str, Tensor], opset: int
) -> list[dict[str, Any]]:
    """torch pads both sides alike, so TensorFlow's uneven padding becomes a node of its own."""
    attributes, source = record["attributes"], record["inputs"][0]
    window = Window(attributes, shapes[source][2:], shapes[record["inputs"][1]][2:])
    attributes.pop("auto_pad", None)
    if window.before == window.after:
        attributes["pads"] = window.before + window.after
        return []
    attributes["pads"], padded = [0] * 4, f"{record['outputs'][0]}.padded"
    record["inputs"][0] = padded
    settings = {"pads": [0, 0, *window.before, 0, 0, *window.after], "value": 0.0}
    if opset < 11:
        return [{"op": "Pad", "inputs": [source], "outputs": [padded], "attributes": settings}]
    constants |= {f"{padded}.{key}": torch.tensor(value) for key, value in settings.items()}
    return [
        {
            "op": "Pad",
            "inputs": [source, *(f"{padded}.{key}" for key in settings)],
            "outputs": [padded],
            "attributes": {},
        }
    ]


def _absorb_bias(
    node: onnx.NodeProto,
    unbiased: dict[str, dict[str, Any]],
    constants: dict[str, Tensor],
    state: dict[str, Tensor],
) -> bool:
    """A layer with no bias and the Add of a constant for each of its outputs are one layer."""
    if node.op_type != "Add":
        return False
    for product, bias in (node.input, reversed(node.input)):
        record = unbiased.get(product)
        if not record or bias not in constants:
            continue
        weight, shape = state[f"{record['layer']}.weight"], constants[bias].shape
        wanted = (len(weight), *[1] * (weight.ndim - 2))
        if shape == wanted or (shape == (1, *wanted) and record["op"] != "MatMul"):
            record["outputs"], record["arguments"]["bias"] = list(node.output), True
            state[f"{record['layer']}.bias"] = constants[bias].flatten()
            return True
    return False


def _layer(op: str, attributes: Attributes, weights: list[Tensor], input_rank: int) -> Layer | None:
    weight = weights[0]
    if op == "Conv" and weight.ndim == 4:
        groups = attributes.get("group", 1)
        arguments = {
            "in_channels": weight.shape[1] * groups,
            "out_channels": weight.shape[0],
            "kernel_size": list(weight.shape[2:]),
            "stride": attributes.get("strides", 1),
            "padding": attributes["pads"][:2],
            "dilation": attributes.get("dilations", 1),
            "groups": groups,
            "bias": len(weights) > 1,
        }
        return "Conv2d", arguments, dict(zip(("weight", "bias"), weights, strict=False))
    same_for_all_rows = all(math.prod(bias.shape[:-1]) == 1 for bias in weights[1:])
    if op in ("Gemm", "MatMul") and weight.ndim == 2 and same_for_all_rows and not attributes.get("transA"):
        weight = attributes.get("alpha", 1) * (weight if attributes.get("transB") else weight.T)
        state = {"weight": weight.contiguous()}
        if len(weights) > 1:
            state["bias"] = attributes.get("beta", 1) * weights[1].flatten().expand(len(weight))
        sizes = {"in_features": weight.shape[1], "out_features": len(weight), "bias": "bias" in state}
        return "Linear", sizes, state
    if op == "BatchNormalization" and input_rank <= 4 and not attributes.get("training_mode"):
        state = dict(zip(("weight", "bias", "running_mean", "running_var"), weights, strict=True))
        settings = {"num_features": len(weight), "eps": attributes.get("epsilon", 1e-5)}
        kind = "BatchNorm2d" if input_rank == 4 else "BatchNorm1d"
        return kind, settings, state | {"num_batches_tracked": torch.tensor(0)}
    over_last_axis = attributes.get("axis", -1) in (-1, input_rank - 1) and weight.ndim == 1 < len(weight)
    if op == "LayerNormalization" and over_last_axis and weights[-1].shape == weight.shape:
        state = {"weight": weight, "bias": weights[1] if len(weights) > 1 else torch.zeros_like(weight)}
        return "LayerNorm", {"normalized_shape": len(weight), "eps": attributes.get("epsilon", 1e-5)}, state
    if op == "PRelu" and weight.ndim >= input_rank - 1 > 0 and weight.shape[1 - input_rank] == weight.numel():
        # The writer needs the rank to give the slopes their shape again.
        attributes["rank"] = input_rank
        return "PReLU", {"num_parameters": weight.numel()}, {"weight": weight.flatten()}
    return None
