"""Computing once what a graph would compute from its weights on every run."""

from typing import Any

import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from facekit.runtime.onnx_shapes import drop_unused


def dequantise_weights(model: onnx.ModelProto) -> None:
    """Store 8-bit weights as floats. Those that were quantised in blocks get their shape back too."""
    graph = model.graph
    stored, restored = {tensor.name: tensor for tensor in graph.initializer}, set()
    for node in list(graph.node):
        wanted = node.op_type == "DequantizeLinear" or (node.op_type == "Reshape" and node.input[0] in restored)
        if wanted and all(name in stored for name in node.input):
            feeds = {name: numpy_helper.to_array(stored[name]) for name in node.input}
            weights: Any = ReferenceEvaluator(node).run(None, feeds)
            graph.initializer.append(numpy_helper.from_array(weights[0], node.output[0]))
            stored[node.output[0]] = graph.initializer[-1]
            restored.add(node.output[0])
            graph.node.remove(node)
    if restored:
        drop_unused(graph)
