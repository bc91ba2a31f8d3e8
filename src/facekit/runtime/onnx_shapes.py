"""Facts about an ONNX graph's layers, and edits that free its shapes."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
import onnx
import onnx.inliner
from onnx import helper

from facekit.core.errors import FacekitError, first_line
from facekit.runtime.onnx_run import runner

STANDARD = ("", "ai.onnx")
# The operators that multiply and accumulate, with the position of their second factor among their inputs.
WEIGHTED = dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "MatMul", "ConvInteger", "MatMulInteger"], 1)
WEIGHTED |= dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], 3)
_PRODUCTS = re.compile(r"Conv|Gemm|MatMul|Einsum|Attention|LSTM|GRU|RNN")


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD), default=1)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: onnx.NodeProto) -> set[str]:
    """A node's inputs, and all that its subgraphs read, since they may use any outer value."""
    inner = (reads(inner) for graph in subgraphs(node) for inner in graph.node)
    return set(node.input).union(*inner) - {""}


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes).node
    del graph.node[:]
    graph.node.extend(copies)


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
    # Old exporters list the weights as inputs too, and a quantiser may then compute them in the graph.
    weights = {tensor.name for tensor in model.graph.initializer} | {
        x for node in model.graph.node for x in node.output
    }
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


def _inferred_at(model: onnx.ModelProto, input_shape: Sequence[int]) -> onnx.ModelProto:
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    forget_inner_shapes(fixed)
    for dimension, size in zip(image_input(fixed).type.tensor_type.shape.dim, input_shape, strict=True):
        dimension.dim_value = size
    return onnx.shape_inference.infer_shapes(fixed, data_prop=True)


def _declared_shapes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    shapes = {value.name: dimensions(value) for value in (*graph.input, *graph.value_info, *graph.output)}
    return shapes | {tensor.name: list(tensor.dims) for tensor in graph.initializer}


def shapes_at(model: onnx.ModelProto, input_shape: Sequence[int]) -> dict[str, list[int]]:
    """The shape of every tensor that is used. Where ONNX's inference gives up, the graph is run to see."""
    inferred = _inferred_at(model, input_shape)
    graph, shapes = inferred.graph, _declared_shapes(inferred.graph)
    settled = {
        value.name
        for value in (*graph.value_info, *graph.output)
        if value.type.HasField("sequence_type") or (value.type.tensor_type.HasField("shape") and all(dimensions(value)))
    }
    used = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
    unknown = [name for node in graph.node for name in node.output if name and name in used and name not in settled]
    if not unknown:
        return shapes
    del graph.output[:], graph.value_info[:]
    for index, name in enumerate(unknown):
        graph.node.append(helper.make_node("Shape", [name], [f"facekit.shape.{index}"]))
        graph.output.append(helper.make_tensor_value_info(f"facekit.shape.{index}", onnx.TensorProto.INT64, None))
    measured = runner(inferred)(np.zeros(input_shape, np.float32))
    return shapes | {name: shape.tolist() for name, shape in zip(unknown, measured, strict=True)}


def count_macs(model: onnx.ModelProto, input_shape: Sequence[int]) -> int:
    """The multiply-accumulates of convolutions and matrix products. Raises FacekitError, rather than leave one out."""
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        shapes = shapes_at(model, input_shape)
        return sum(_macs(node, shapes) for node in model.graph.node)
    except (ValueError, KeyError) as error:
        raise FacekitError(f"the model's MACs cannot be counted: {first_line(error)}") from error


def _macs(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int:
    if _hides_products(node):
        raise ValueError(f"it has products inside the operator {node.op_type}")
    if node.op_type not in (*WEIGHTED, "Einsum", "Attention"):
        return 0
    first, outputs = shapes[node.input[0]], math.prod(shapes.get(node.output[0], [0]))
    if node.op_type == "Einsum":
        terms = helper.get_node_attr_value(node, "equation").decode().replace(" ", "").split("->")[0].split(",")
        return _einsum_macs(terms, [shapes[name] for name in node.input])
    if node.op_type == "Attention":
        # Each query meets each key, and each output sums over the keys.
        return (math.prod(first) + outputs) * shapes[node.input[1]][-2]
    second = shapes[node.input[WEIGHTED[node.op_type]]]
    if "Conv" in node.op_type:
        return (math.prod(first) if node.op_type == "ConvTranspose" else outputs) * math.prod(second[1:])
    transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
    return outputs * first[-2 if transposed else -1]


def _einsum_macs(terms: list[str], shapes: list[list[int]]) -> int:
    if len(terms) == 1:
        return 0
    if len(terms) > 2:
        raise ValueError("the cost of an Einsum of several factors depends on their order")
    sizes: dict[object, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        head, _, tail = term.partition("...")
        for axis, size in zip([*head, *range(len(head + tail) - len(shape), 0), *tail], shape, strict=True):
            sizes[axis] = max(size, sizes.get(axis, 1))
    return math.prod(sizes.values())


def _hides_products(node: onnx.NodeProto) -> bool:
    if node.op_type in WEIGHTED or (node.op_type in ("Einsum", "Attention") and node.domain in STANDARD):
        return False
    inner = [inner for graph in subgraphs(node) for inner in graph.node]
    return any(_PRODUCTS.search(x.op_type) for x in (node, *inner)) or any(map(_hides_products, inner))


def count_parameters(model: onnx.ModelProto) -> int:
    weights = (tensor for tensor in model.graph.initializer if tensor.data_type != onnx.TensorProto.INT64)
    return sum(math.prod(tensor.dims) for tensor in weights)


def drop_other_inputs(model: onnx.ModelProto) -> None:
    """Keep only the picture: the others are weights, or unused."""
    image, inputs = image_input(model).name, model.graph.input
    for index in reversed(range(len(inputs))):
        if inputs[index].name != image:
            del inputs[index]
    # Version 3 required weights to be inputs.
    model.ir_version = max(model.ir_version, 4)


def free_batch_and_widths(model: onnx.ModelProto, size: tuple[int, int]) -> None:
    """Let a recogniser of `size` take any batch and any layer widths, as far as its last reshape decides that.

    Galleries store a hash of what this makes of a published file, so its result must never change.
    """
    drop_other_inputs(model)
    _reshapes_to_flattens(model, _declared_shapes(_inferred_at(model, (1, 3, *size)).graph))
    batch, _, height, width = image_input(model).type.tensor_type.shape.dim
    batch.dim_param, (height.dim_value, width.dim_value) = "batch", size
    forget_inner_shapes(model)
    drop_unused(model.graph)


def free_picture_size(model: onnx.ModelProto) -> None:
    """Let a detector take one picture of any size."""
    drop_other_inputs(model)
    batch, _, height, width = image_input(model).type.tensor_type.shape.dim
    batch.dim_value, height.dim_param, width.dim_param = 1, "height", "width"
    forget_inner_shapes(model)
    drop_unused(model.graph)


def _reshapes_to_flattens(model: onnx.ModelProto, shapes: dict[str, list[int]]) -> None:
    # A Reshape spells out the batch and the width; a Flatten follows them.
    for node in model.graph.node:
        if node.op_type == "Reshape":
            before, after = shapes.get(node.input[0], []), shapes.get(node.output[0], [])
            if len(before) == 4 and before[0] == 1 and after == [1, math.prod(before)]:
                node.CopyFrom(helper.make_node("Flatten", node.input[:1], node.output, node.name))


def drop_unused(graph: onnx.GraphProto) -> None:
    if any(map(subgraphs, graph.node)):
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
