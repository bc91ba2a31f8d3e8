"""Facts about an ONNX graph's layers, and edits that free its shapes."""

import itertools
import math
import re
from collections.abc import Sequence

import onnx
from onnx import helper


def layer_key(name: str) -> str:
    """The spelling of a layer's name that is the same in torch, in ONNX and in a profile."""
    return re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")


def layer_name(node: onnx.NodeProto) -> str:
    weight = node.input[1] if len(node.input) > 1 else ""
    if weight.endswith((".weight", "_weight")):
        return layer_key(weight[: -len(".weight")])
    # TorchScript names read /blocks/blocks.0/Conv: drop the repeats and the operator.
    parts = (node.name or node.output[0]).split("/")
    unrepeated = [part for part, inner in itertools.pairwise(parts) if not inner.startswith(f"{part}.")]
    return layer_key("_".join(unrepeated)) or layer_key(parts[-1])


def image_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    # Old exporters list the weights as inputs too.
    weights = {tensor.name for tensor in model.graph.initializer}
    used = {name for node in model.graph.node for name in node.input} - weights
    inputs = [value for value in model.graph.input if value.name in used]
    if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) != 4:
        raise ValueError("expected one input of shape [batch, 3, height, width]")
    return inputs[0]


def dimensions(value: onnx.ValueInfoProto) -> list[int]:
    """A value's shape, with 0 where it is free."""
    return [max(dimension.dim_value, 0) for dimension in value.type.tensor_type.shape.dim]


def forget_inner_shapes(model: onnx.ModelProto) -> None:
    del model.graph.value_info[:]
    for output in model.graph.output:
        for axis, dimension in enumerate(output.type.tensor_type.shape.dim):
            dimension.dim_param = f"{layer_key(output.name)}_{axis}"


def shapes_at(model: onnx.ModelProto, input_shape: Sequence[int]) -> dict[str, list[int]]:
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    forget_inner_shapes(fixed)
    for dimension, size in zip(image_input(fixed).type.tensor_type.shape.dim, input_shape, strict=True):
        dimension.dim_value = size
    graph = onnx.shape_inference.infer_shapes(fixed, data_prop=True).graph
    shapes = {value.name: dimensions(value) for value in (*graph.input, *graph.value_info, *graph.output)}
    return shapes | {tensor.name: list(tensor.dims) for tensor in graph.initializer}


def count_macs(model: onnx.ModelProto, input_shape: Sequence[int]) -> int:
    shapes = shapes_at(model, input_shape)
    total = 0
    for node in model.graph.node:
        if node.op_type == "Conv":
            depth = math.prod(shapes[node.input[1]][1:])
        elif node.op_type in ("Gemm", "MatMul"):
            depth = shapes.get(node.input[0], [0])[-1]
        else:
            continue
        total += depth * math.prod(shapes.get(node.output[0], [0]))
    return total


def count_parameters(model: onnx.ModelProto) -> int:
    weights = (tensor for tensor in model.graph.initializer if tensor.data_type != onnx.TensorProto.INT64)
    return sum(math.prod(tensor.dims) for tensor in weights)


def free_shapes(model: onnx.ModelProto, size: tuple[int, int] | None) -> None:
    """Let a recogniser of `size` take any batch and any layer widths; a detector (`None`), any picture."""
    image = image_input(model)
    graph = model.graph
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name != image.name:
            del graph.input[index]
    # Version 3 required weights to be inputs.
    model.ir_version = max(model.ir_version, 4)
    batch, _, height, width = image.type.tensor_type.shape.dim
    if size is None:
        batch.dim_value, height.dim_param, width.dim_param = 1, "height", "width"
    else:
        _reshapes_to_flattens(model, shapes_at(model, (1, 3, *size)))
        batch.dim_param, (height.dim_value, width.dim_value) = "batch", size
    forget_inner_shapes(model)
    drop_unused(graph)


def _reshapes_to_flattens(model: onnx.ModelProto, shapes: dict[str, list[int]]) -> None:
    # A Reshape spells out the batch and the width; a Flatten follows them.
    for node in model.graph.node:
        if node.op_type == "Reshape":
            before, after = shapes.get(node.input[0], []), shapes.get(node.output[0], [])
            if len(before) == 4 and before[0] == 1 and after == [1, math.prod(before)]:
                node.CopyFrom(helper.make_node("Flatten", node.input[:1], node.output, node.name))


def drop_unused(graph: onnx.GraphProto) -> None:
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # A subgraph may use any outer value.
    used = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if used.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            used.update(graph.node[index].input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
