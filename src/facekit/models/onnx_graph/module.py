import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from facekit.models.onnx_graph.foreign import run_foreign
from facekit.models.onnx_graph.operators import OPERATORS

LAYERS: dict[str, type[nn.Module]] = {
    layer.__name__: layer for layer in (nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.PReLU)
}


def run_node(node: dict[str, Any], opset: int, inputs: list[Tensor | None]) -> Any:
    if node["op"] in OPERATORS:
        with contextlib.suppress(NotImplementedError):
            context = {"opset": opset, "outputs": len(node["outputs"])}
            return OPERATORS[node["op"]](node["attributes"] | context, *inputs)
    return run_foreign(node, opset, inputs)


class OnnxGraph(nn.Module):
    """Runs a graph given as plain data. Operators with weights are ordinary torch layers, so they can be cut.

    Each node has `op`, `inputs`, `outputs` and `attributes`. One with weights also has `layer`, its name,
    `kind`, a key of `LAYERS`, and `arguments`. `constants` gives the shape and dtype of every other tensor,
    and `results` the rank of each output.
    """

    def __init__(
        self,
        nodes: list[dict[str, Any]],
        constants: dict[str, dict[str, Any]],
        source: str,
        results: dict[str, int],
        opset: int,
    ) -> None:
        super().__init__()
        self.nodes, self.source, self.results, self.opset = nodes, source, results, opset
        self.constants = {name: f"constant_{index}" for index, name in enumerate(constants)}
        for name, constant in constants.items():
            empty = torch.zeros(constant["shape"], dtype=getattr(torch, constant["dtype"]))
            self.register_buffer(self.constants[name], empty)
        for node in nodes:
            if "layer" in node:
                self.add_module(node["layer"], LAYERS[node["kind"]](**node["arguments"]))
        self._last_use = {name: index for index, node in enumerate(nodes) for name in node["inputs"]}

    def forward(self, images: Tensor) -> Any:
        values = {name: getattr(self, buffer) for name, buffer in self.constants.items()}
        values[self.source] = images
        for index, node in enumerate(self.nodes):
            inputs = [values[name] if name else None for name in node["inputs"]]
            result = getattr(self, node["layer"])(*inputs) if "layer" in node else run_node(node, self.opset, inputs)
            values.update(zip(node["outputs"], result if isinstance(result, tuple) else [result], strict=False))
            for name in node["inputs"]:
                if self._last_use[name] == index and name not in self.results:
                    values.pop(name, None)
        results = tuple(values[name] for name in self.results)
        return results[0] if len(results) == 1 else results
