"""Freeing the batch of a graph whose exporter wrote it into constants.

The graph is walked with twice the batch that it was made for. The one axis of each value that doubles holds
the batch, and a node whose constants would keep that axis from growing is rewritten.
"""

import itertools
import math
import operator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from facekit.runtime.constants import add_constant, evaluate_node, fold_constants
from facekit.runtime.onnx_shapes import dimensions, drop_unused, image_input, opset_of, set_nodes, shapes_at

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where", "MatMul")
# Shape inference reads the values of such short constants as axes and pads.
_MAX_SETTING_SIZE = 16


def free_batch(model: onnx.ModelProto, input_shape: tuple[int, ...]) -> None:
    """`input_shape` is the one at which the graph works. The caller has to check the result."""
    shapes = shapes_at(model, input_shape)
    for node in model.graph.node:
        if node.op_type in ("Shape", "Size") and node.input[0] in shapes:
            like = np.broadcast_to(np.float32(0), shapes[node.input[0]])
            value = numpy_helper.from_array(evaluate_node(node, {node.input[0]: like}, opset_of(model))[0])
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=value))
    fold_constants(model)
    _gathers_to_reshapes(model.graph, shapes)
    set_nodes(model.graph, _Walk(model, shapes, input_shape[0]).nodes())
    drop_unused(model.graph)


def _gathers_to_reshapes(graph: onnx.GraphProto, shapes: dict[str, list[int]]) -> None:
    """torch writes a change of memory layout as flattening the whole batch and then gathering every value in order."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    flattened = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Reshape" and len(shapes.get(node.output[0], [])) == 1
    }
    for node in graph.node:
        if node.op_type == "Gather" and node.input[0] in flattened and node.input[1] in stored:
            indices = numpy_helper.to_array(stored[node.input[1]])
            if np.array_equal(indices.ravel(), np.arange(shapes[node.input[0]][0])):
                shape = add_constant(graph, f"{node.output[0]}.fixed_shape", np.array(indices.shape, np.int64))
                node.CopyFrom(helper.make_node("Reshape", [flattened[node.input[0]], shape], node.output))
    drop_unused(graph)


class _Walk:
    def __init__(self, model: onnx.ModelProto, shapes: dict[str, list[int]], batch: int) -> None:
        self.model, self.graph, self.shapes, self.batch = model, model.graph, shapes, batch
        self.stored = {tensor.name: tensor for tensor in self.graph.initializer}
        self.types = {name: helper.make_tensor_type_proto(x.data_type, x.dims) for name, x in self.stored.items()}
        # For each value that grows: the axis, and how many other positions precede the batch within that axis.
        self.places: dict[str, tuple[int, int]] = {}
        self.written: list[onnx.NodeProto] = []
        image = image_input(model).name
        self._set_doubled(image, TensorProto.FLOAT, shapes[image], 0)
        shape = self._add("Shape", [image], "facekit.input_shape")
        self.count = self._add("Gather", [shape, self._integers("facekit.first", [0])], "facekit.batch")

    def nodes(self) -> list[onnx.NodeProto]:
        for node in self.graph.node:
            source = next((name for name in node.input if name in self.places), None)
            reshapes = node.op_type in ("Reshape", "Squeeze") and self.shapes.get(node.output[0])
            if source and reshapes:
                self._reshape(node, source)
            elif source and node.op_type == "Resize" and len(node.input) == 4 and node.input[3] in self.stored:
                self._resize(node, source)
            else:
                if source and node.op_type == "Expand" and node.input[1] in self.stored:
                    self._expand(node, source)
                elif source and node.op_type in (*_BROADCASTING, "Concat"):
                    self._repeat_constants(node, source)
                self._infer(node, self.places[source][1] if source else 1)
            self.written.append(node)
        return self.written

    def _reshape(self, node: onnx.NodeProto, source: str) -> None:
        """A reshape keeps the order in memory, and so the number of positions that precede the batch."""
        before, after = self.shapes[source], self.shapes[node.output[0]]
        old_axis, outer = self.places[source]
        preceding = math.prod(before[:old_axis]) * outer
        starts = [1, *itertools.accumulate(after, operator.mul)]
        # The last axis holds features, so [length, 1, width] to [length, width] merges the batch outwards.
        axes = range(max(len(after) - 1, 1))
        fitting = [axis for axis in axes if starts[axis] == preceding and after[axis] % self.batch == 0]
        axis = fitting[0] if fitting else max(axis for axis in axes if starts[axis] <= preceding)
        # A 0 copies the input's size, which lets the width change in pruning too.
        target = list(after)
        for index in range(min(len(before), len(after))):
            if before[index] != after[index] or (index == old_axis) != (index == axis):
                break
            target[index] = 0
        target[axis] = target[axis] and -1
        inputs = [source, self._integers(f"{node.output[0]}.shape", target)]
        node.CopyFrom(helper.make_node("Reshape", inputs, node.output, node.name))
        self._set_doubled(node.output[0], self._type(source), after, axis, preceding // starts[axis])

    def _resize(self, node: onnx.NodeProto, source: str) -> None:
        name, after = f"{node.output[0]}.sizes", self.shapes[node.output[0]]
        if len(self._array(node.input[3])) == len(after):
            node.input[3] = self._add("Concat", [self.count, self._integers(f"{name}.rest", after[1:])], name, axis=0)
        self._set_doubled(node.output[0], self._type(source), after, 0)

    def _expand(self, node: onnx.NodeProto, source: str) -> None:
        after = self.shapes[node.output[0]]
        before = [1] * (len(after) - len(self.shapes[source])) + self.shapes[source]
        target = [1 if old == new else new for old, new in zip(before, after, strict=True)]
        node.input[1] = self._integers(f"{node.output[0]}.shape", target)

    def _repeat_constants(self, node: onnx.NodeProto, source: str) -> None:
        """A class token or an attention mask is stored for the exporter's batch, and must follow ours."""
        shape, (batch_axis, _) = self.shapes[source], self.places[source]
        if node.op_type == "MatMul" and batch_axis >= len(shape) - 2:
            return
        for index, name in enumerate(node.input):
            sizes = list(self.stored[name].dims) if name in self.stored else []
            axis = batch_axis - len(shape) + len(sizes)
            if axis < 0 or sizes[axis] != shape[batch_axis] or (sizes[axis] == 1 and node.op_type != "Concat"):
                continue
            new = f"{node.output[0]}.operand_{index}"
            one = add_constant(self.graph, f"{new}.one", np.split(self._array(name), self.batch, axis)[0])
            once = self._integers(f"{new}.once", [1])
            parts = [self.count if other == axis else once for other in range(len(sizes))]
            node.input[index] = self._add("Tile", [one, self._add("Concat", parts, f"{new}.repeats", axis=0)], new)
            self._set_doubled(new, self._type(name), sizes, axis)

    def _infer(self, node: onnx.NodeProto, outer: int) -> None:
        inputs = [name for name in node.input if name]
        settings = {x: self.stored[x] for x in inputs if x in self.stored}
        try:
            self.types |= onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, opset_of(self.model)),
                node,
                {name: self.types[name] for name in inputs},
                {name: x for name, x in settings.items() if math.prod(x.dims) <= _MAX_SETTING_SIZE},
                opset_imports=list(self.model.opset_import),
            )
        except (KeyError, onnx.defs.SchemaError, onnx.shape_inference.InferenceError) as error:
            raise ValueError(f"the batch cannot be followed through {node.op_type} {node.name}") from error
        for name in node.output:
            if name in self.types and name in self.shapes:
                doubled = dimensions(helper.make_value_info(name, self.types[name]))
                grown = [axis for axis, (a, b) in enumerate(zip(self.shapes[name], doubled, strict=False)) if b > a]
                if grown:
                    self.places[name] = (grown[0], outer)

    def _set_doubled(self, name: str, element_type: int, shape: list[int], axis: int, outer: int = 1) -> None:
        doubled = [2 * size if index == axis else size for index, size in enumerate(shape)]
        self.types[name], self.places[name] = helper.make_tensor_type_proto(element_type, doubled), (axis, outer)

    def _add(self, operator: str, inputs: list[str], output: str, axis: int | None = None) -> str:
        self.written.append(helper.make_node(operator, inputs, [output], axis=axis))
        return output

    def _integers(self, name: str, values: list[int]) -> str:
        add_constant(self.graph, name, np.array(values, np.int64))
        self.stored[name] = self.graph.initializer[-1]
        self.types[name] = helper.make_tensor_type_proto(TensorProto.INT64, [len(values)])
        return name

    def _array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.stored[name])

    def _type(self, name: str) -> int:
        return self.types[name].tensor_type.elem_type
