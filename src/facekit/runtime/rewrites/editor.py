"""The bookkeeping that rewrites share: who makes and reads each value, and replacing nodes in order."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from facekit.runtime.onnx_shapes import drop_unused, subgraphs


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def varying(graph: onnx.GraphProto) -> set[str]:
    """The values that depend on the picture's pixels. Runtimes compute the others once."""
    names = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "Shape" and not names.isdisjoint(node.input):
            names.update(filter(None, node.output))
    return names


def per_channel(values: np.ndarray | None, channels: int, rank: int = 4) -> np.ndarray | None:
    """One number for each channel, if `values` varies along no other axis of a channels-first value of this rank."""
    if values is None or values.ndim > rank:
        return None
    shape = (1,) * (rank - values.ndim) + values.shape
    return np.broadcast_to(values.ravel(), channels) if shape[1] == values.size in (1, channels) else None


class Editor:
    """One pass over a graph. What it adds is named after the node that it replaces, so profiles can be traced back."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = graph = model.graph
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._tensors[node.output[0]] = node.attribute[0].t
        self._readers = Counter([name for node in graph.node for name in node.input] + [x.name for x in graph.output])
        self._names = {*self._tensors, *self._readers, *(x for node in graph.node for x in (node.name, *node.output))}
        self._producers: dict[str, onnx.NodeProto] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._aliases: dict[str, str] = {}
        self._current = onnx.NodeProto()

    def sweep(self, rule: Callable[["Editor", onnx.NodeProto], bool]) -> bool:
        """Offer each node to `rule`, which returns whether it has put others in its place. Returns whether any was."""
        # A subgraph may read any outer value, unseen by the counts here.
        if any(map(subgraphs, self.graph.node)):
            return False
        changed = False
        for original in self.graph.node:
            self._current = node = onnx.NodeProto()
            node.CopyFrom(original)
            node.input[:] = [self._aliases.get(name, name) for name in node.input]
            if not node.domain and rule(self, node):
                changed = True
            else:
                self.keep(node)
        if changed:
            del self.graph.node[:], self.graph.value_info[:]
            self.graph.node.extend(self._nodes)
            drop_unused(self.graph)
        return changed

    def constant(self, name: str) -> np.ndarray | None:
        """The value of a float32 weight."""
        tensor = self._tensors.get(name)
        return numpy_helper.to_array(tensor) if tensor and tensor.data_type == onnx.TensorProto.FLOAT else None

    def holds(self, name: str, value: float | tuple[int, ...]) -> bool:
        """Whether `name` is a constant of just this number, or these."""
        tensor = self._tensors.get(name)
        if not tensor or math.prod(tensor.dims) != np.size(value):
            return False
        return np.allclose(numpy_helper.to_array(tensor).ravel(), value, rtol=1e-6, atol=0)

    def producer(self, name: str, *operators: str, private: bool = True) -> onnx.NodeProto | None:
        """The earlier node that makes `name`, if it is one of these. If `private`, only one node may read `name`."""
        node = self._producers.get(name)
        return node if node and node.op_type in operators and not (private and self._readers[name] > 1) else None

    def keep(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)
        self._producers.update(dict.fromkeys(node.output, node))

    def add(self, operator: str, *inputs: str | np.ndarray, output: str = "", name: str = "", **settings: Any) -> str:
        """Append a node, and return the name of its output. Arrays become weights."""
        output = output or self._fresh(operator)
        names = [value if isinstance(value, str) else self._store(value) for value in inputs]
        self.keep(helper.make_node(operator, names, [output], name or self._fresh("node"), **settings))
        return output

    def layer(self, node: onnx.NodeProto | None) -> tuple[np.ndarray, np.ndarray] | None:
        """The weights and bias of a convolution or a norm, if they are plain floats."""
        if node is None or (weights := self.constant(node.input[1])) is None:
            return None
        bias = self.constant(node.input[2]) if any(node.input[2:]) else np.zeros(len(weights), np.float32)
        return None if bias is None else (weights, bias)

    def set_input(self, node: onnx.NodeProto, index: int, value: np.ndarray) -> None:
        node.input.extend([""] * (index + 1 - len(node.input)))
        node.input[index] = self.weight(value, node.input[index])

    def weight(self, value: np.ndarray, name: str) -> str:
        """Replace the weight `name`. It keeps that name, by which layers are known, unless other nodes share it."""
        if name not in self._tensors or self._readers[name] > 1:
            return self._store(value)
        self._tensors[name].CopyFrom(numpy_helper.from_array(value.astype(np.float32), name))
        return name

    def release(self, name: str) -> str:
        """Free the name of a weight for a computed value to take. Returns "" if other nodes share the weight."""
        if self._readers[name] > 1 or name in self._producers:
            return ""
        self._tensors.pop(name).name = self._fresh("released")
        return name

    def take_over(self, node: onnx.NodeProto, output: str) -> None:
        """Let an earlier node make `output` in place of what it made."""
        node.output[0] = output
        self._producers[output] = node

    def replace_with(self, node: onnx.NodeProto, value: str) -> None:
        """Let whatever reads the output of `node` read `value`."""
        if any(output.name == node.output[0] for output in self.graph.output):
            self.add("Identity", value, output=node.output[0])
        else:
            self._aliases[node.output[0]] = value
            self._readers[value] += self._readers[node.output[0]] - (value in node.input)

    def _store(self, value: np.ndarray) -> str:
        name = self._fresh("value")
        stored = value.astype(np.float32) if value.dtype.kind == "f" else value
        self.graph.initializer.append(numpy_helper.from_array(stored, name))
        self._tensors[name] = self.graph.initializer[-1]
        return name

    def _fresh(self, kind: str) -> str:
        candidates = (f"{self._current.output[0]}.{kind}{number}" for number in itertools.count())
        name = next(name for name in candidates if name not in self._names)
        self._names.add(name)
        return name
