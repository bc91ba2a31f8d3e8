"""The order of a graph's nodes, the layout of its input and the choice of its output."""

import graphlib
import math
import tempfile
from pathlib import Path

import onnx
from onnx import helper

from facekit.runtime.onnx_run import load_graph
from facekit.runtime.onnx_shapes import dimensions, drop_unused, image_input, reads, set_nodes, shapes_at

# These would merge layers that training and pruning keep apart, or spell out widths.
_UNWANTED_OPTIMISERS = ("ConvBNFusion", "MatMul_BatchNormalization_Fusion", "MatMulAddFusion", "ReshapeFusion")


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads. A graph in such an order keeps it."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {index: sorted(makers[x] for x in reads(node) if x in makers) for index, node in enumerate(graph.node)}
    if any(earlier >= index for index, earliers in needs.items() for earlier in earliers):
        try:
            set_nodes(graph, [graph.node[index] for index in graphlib.TopologicalSorter(needs).static_order()])
        except graphlib.CycleError as error:
            raise ValueError("its nodes depend on each other in a circle") from error


def take_channels_first(model: onnx.ModelProto) -> bool:
    """Give a channels-last input the usual layout, with a transpose behind it. Returns whether it had to."""
    image = image_input(model)
    _, second, _, last = dimensions(image)
    if second == 3:
        return False
    if last != 3:
        shape = ", ".join(str(size or "any") for size in dimensions(image))
        raise ValueError(f"its input has the shape [{shape}], not that of pictures with three colours")
    transposed = f"{image.name}.channels_last"
    for node in model.graph.node:
        node.input[:] = [transposed if name == image.name else name for name in node.input]
    model.graph.node.insert(0, helper.make_node("Transpose", [image.name], [transposed], perm=[0, 2, 3, 1]))
    shape_proto = image.type.tensor_type.shape
    shape_proto.CopyFrom(onnx.TensorShapeProto(dim=[shape_proto.dim[axis] for axis in (0, 3, 1, 2)]))
    return True


def cancel_transposes(model: onnx.ModelProto) -> None:
    """By ONNX Runtime's basic optimisations, which move transposes through a graph and add only standard operators."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimised.onnx")
        load_graph(model, "ORT_ENABLE_BASIC", copy=path, disabled_optimizers=_UNWANTED_OPTIMISERS)
        model.graph.CopyFrom(onnx.load(path).graph)
    del model.graph.value_info[:]


def keep_embedding(model: onnx.ModelProto, input_shape: tuple[int, ...], name: str | None) -> None:
    """Drop the other outputs. Without a name, all of those must be one number a face, as AdaFace's norm is."""
    outputs = list(model.graph.output)
    if name is not None:
        chosen = [output for output in outputs if output.name == name]
    elif len(outputs) > 1:
        shapes = shapes_at(model, input_shape)
        chosen = [output for output in outputs if math.prod(shapes.get(output.name, [])) > input_shape[0]]
    else:
        return
    if len(chosen) != 1:
        names = ", ".join(output.name for output in outputs)
        raise ValueError(f"it has {len(outputs)} outputs ({names}); name the embedding among them with --embedding")
    for index in reversed(range(len(outputs))):
        if outputs[index].name != chosen[0].name:
            del model.graph.output[index]
    drop_unused(model.graph)
