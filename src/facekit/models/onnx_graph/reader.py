"""From an ONNX model to the arguments and weights of an `OnnxGraph`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from facekit.models.onnx_graph.operators import OPERATORS, Attributes, symmetric_padding
from facekit.runtime.onnx_shapes import dimensions, image_input, layer_name, shapes_at

Layer = tuple[str, dict[str, Any], dict[str, Tensor]]


def read_graph(model: onnx.ModelProto, input_shape: Sequence[int]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Raises NotImplementedError, naming the operator, for a graph that torch cannot run."""
    shapes = shapes_at(model, input_shape)
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    constants, operations = _split_constants(model.graph)
    uses = Counter(name for node in operations for name in node.input)
    uses.update(output.name for output in model.graph.output)
    nodes: list[dict[str, Any]] = []
    state: dict[str, Tensor] = {}
    unbiased: dict[str, dict[str, Any]] = {}
    taken = set(dir(nn.Module())) | {"nodes", "source", "results", "opset", "constants"}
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
        if node.op_type in ("Conv", "MaxPool", "AveragePool"):
            nodes += _pad_apart(record, shapes, constants, opset)
        layer = None
        if len(node.input) > 1 and all(name in constants for name in node.input[1:] if name):
            weights = [constants[name] for name in node.input[1:] if name]
            layer = _layer(node.op_type, attributes, weights, len(shapes.get(node.input[0], [0] * 4)))
        if layer:
            name = layer_name(node) or "layer"
            name = f"{name}_{len(nodes)}" if name in taken else name
            taken.add(name)
            record |= {"layer": name, "kind": layer[0], "arguments": layer[1], "inputs": record["inputs"][:1]}
            state |= {f"{name}.{key}": tensor for key, tensor in layer[2].items()}
            if node.op_type == "MatMul" and uses[node.output[0]] == 1:
                unbiased[node.output[0]] = record
        elif node.domain not in ("", "ai.onnx") or any(attribute.HasField("g") for attribute in node.attribute):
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
    pads, automatic = attributes.get("pads", [0] * 4), attributes.pop("auto_pad", "")
    if automatic.startswith("SAME"):
        kernel = attributes.get("kernel_shape") or shapes[record["inputs"][1]][2:]
        geometry = zip(
            shapes[source][2:],
            kernel,
            attributes.get("strides", [1, 1]),
            attributes.get("dilations", [1, 1]),
            strict=True,
        )
        totals = [
            max((size - 1) // stride * stride + (k - 1) * dilation + 1 - size, 0)
            for size, k, stride, dilation in geometry
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = attributes["pads"] = less + more if automatic == "SAME_UPPER" else more + less
    if pads[:2] == pads[2:] or (record["op"] == "AveragePool" and not attributes.get("count_include_pad")):
        return []
    attributes["pads"], padded = [0] * 4, f"{record['outputs'][0]}.padded"
    record["inputs"][0] = padded
    settings = {"pads": [0, 0, *pads[:2], 0, 0, *pads[2:]], "value": -3e38 if record["op"] == "MaxPool" else 0.0}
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


def _tensor(value: Any) -> Tensor:
    return torch.tensor(numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value)


def _split_constants(graph: onnx.GraphProto) -> tuple[dict[str, Tensor], list[onnx.NodeProto]]:
    constants = {tensor.name: _tensor(tensor) for tensor in graph.initializer}
    operations = []
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = _tensor(_value(node.attribute[0]))
        elif node.op_type in ("Identity", "Reshape", "Unsqueeze", "Transpose") and all(
            name in constants for name in node.input
        ):
            # Exporters share and reshape weights with these.
            attributes = {attribute.name: _value(attribute) for attribute in node.attribute}
            constants[node.output[0]] = OPERATORS[node.op_type](attributes, *map(constants.get, node.input))
        else:
            operations.append(node)
    return constants, operations


def _absorb_bias(
    node: onnx.NodeProto,
    unbiased: dict[str, dict[str, Any]],
    constants: dict[str, Tensor],
    state: dict[str, Tensor],
) -> bool:
    """MatMul followed by Add is one linear layer."""
    if node.op_type != "Add":
        return False
    for product, bias in (node.input, reversed(node.input)):
        record = unbiased.get(product)
        if record and bias in constants and constants[bias].shape == (record["arguments"]["out_features"],):
            record["outputs"], record["arguments"]["bias"] = list(node.output), True
            state[f"{record['layer']}.bias"] = constants[bias]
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
            "padding": symmetric_padding(attributes),
            "dilation": attributes.get("dilations", 1),
            "groups": groups,
            "bias": len(weights) > 1,
        }
        return "Conv2d", arguments, dict(zip(("weight", "bias"), weights, strict=False))
    if op in ("Gemm", "MatMul") and weight.ndim == 2 and not attributes.get("transA"):
        weight = attributes.get("alpha", 1) * (weight if attributes.get("transB") else weight.T)
        state = {"weight": weight.contiguous()}
        if len(weights) > 1:
            state["bias"] = attributes.get("beta", 1) * weights[1].flatten().expand(len(weight))
        sizes = {"in_features": weight.shape[1], "out_features": len(weight), "bias": "bias" in state}
        return "Linear", sizes, state
    if op == "BatchNormalization" and not attributes.get("training_mode"):
        state = dict(zip(("weight", "bias", "running_mean", "running_var"), weights, strict=True))
        settings = {"num_features": len(weight), "eps": attributes.get("epsilon", 1e-5)}
        kind = "BatchNorm2d" if input_rank == 4 else "BatchNorm1d"
        return kind, settings, state | {"num_batches_tracked": torch.tensor(0)}
    if op == "PRelu" and weight.ndim >= input_rank - 1 and weight.shape[1 - input_rank] == weight.numel():
        # The writer needs the rank to give the slopes their shape again.
        attributes["rank"] = input_rank
        return "PReLU", {"num_parameters": weight.numel()}, {"weight": weight.flatten()}
    return None
