"""Computing once what a graph would compute from its weights on every run."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from facekit.runtime.onnx_shapes import STANDARD, drop_unused, opset_of, subgraphs

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def evaluate_node(node: onnx.NodeProto, feeds: dict[str, np.ndarray], opset: int) -> list[Any]:
    """A node's outputs, by ONNX's own reference code."""
    from onnx.reference import ReferenceEvaluator

    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        opset = max(opset, 19)  # The reference code starts there, and the versions before are special cases of it.
    sources, results = [
        [helper.make_empty_tensor_value_info(name) for name in names if name] for names in (feeds, node.output)
    ]
    outputs: Any = ReferenceEvaluator(helper.make_graph([node], "node", sources, results), {"": opset}).run(None, feeds)
    return outputs


def add_constant(graph: onnx.GraphProto, name: str, value: Any) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def fold_constants(model: onnx.ModelProto) -> None:
    """Turn every value that does not depend on the input into an initializer. That dequantises 8-bit weights too."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    folded = []
    for index, node in enumerate(graph.node):
        if all(name in stored for name in node.input if name) and (values := _outputs(node, stored, opset_of(model))):
            for name, value in zip(filter(None, node.output), values, strict=True):
                add_constant(graph, name, value)
                stored[name] = graph.initializer[-1]
            folded.append(index)
    for index in reversed(folded):
        del graph.node[index]
    drop_unused(graph)


def _outputs(node: onnx.NodeProto, stored: dict[str, onnx.TensorProto], opset: int) -> list[np.ndarray]:
    """Nothing for a node that has to stay."""
    if node.domain not in STANDARD or node.op_type.startswith(_RANDOM) or subgraphs(node):
        return []
    if node.op_type == "Constant" and node.attribute[0].HasField("t"):
        # Most graphs need only this, and the reference code takes a while to import.
        return [numpy_helper.to_array(node.attribute[0].t)]
    try:
        values = evaluate_node(node, {x: numpy_helper.to_array(stored[x]) for x in node.input if x}, opset)
    except (RuntimeError, TypeError, ValueError):
        return []  # The reference code lacks some old versions of operators, which the runtimes have.
    return values if all(isinstance(value, np.ndarray | np.generic) for value in values) else []
