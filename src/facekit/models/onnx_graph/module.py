import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from facekit.models.onnx_graph.edits import Node, scaled
from facekit.models.onnx_graph.foreign import run_foreign
from facekit.models.onnx_graph.operators import OPERATORS

LAYERS: dict[str, type[nn.Module]] = {
    layer.__name__: layer for layer in (nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.PReLU, nn.LayerNorm)
}
# A graph whose nodes were changed holds them here as JSON, so that they travel wherever its weights do.
WIRING_BUFFER = "wiring"


def run_node(node: Node, opset: int, inputs: list[Tensor | None]) -> Any:
    if "ratios" not in node:
        return _run_operator(node, opset, inputs)
    if node["op"] == "Shape":
        return scaled(_run_operator(node, opset, inputs), node)
    assert inputs[-1] is not None
    return _run_operator(node, opset, [*inputs[:-1], scaled(inputs[-1], node)])


def _run_operator(node: Node, opset: int, inputs: list[Tensor | None]) -> Any:
    if node["op"] in OPERATORS:
        with contextlib.suppress(NotImplementedError):
            context = {"opset": opset, "outputs": len(node["outputs"])}
            return OPERATORS[node["op"]](node["attributes"] | context, *inputs)
    return run_foreign(node, opset, inputs)


class OnnxGraph(nn.Module):
    """Runs a graph given as plain data. Operators with weights are ordinary torch layers, so they can be cut.

    Each node has `op`, `inputs`, `outputs` and `attributes`. One with weights also has `layer`, its name,
    `kind`, a key of `LAYERS`, and `arguments`. `constants` gives the shape and dtype of every other tensor,
    and `results` the rank of each output. A cut may give a node `ratios`, which `edits.py` explains.
    """

    def __init__(
        self,
        nodes: list[Node],
        constants: dict[str, dict[str, Any]],
        source: str,
        results: dict[str, int],
        opset: int,
    ) -> None:
        super().__init__()
        self.source, self.results, self.opset = source, results, opset
        self.constants = {name: f"constant_{index}" for index, name in enumerate(constants)}
        for name, constant in constants.items():
            empty = torch.zeros(constant["shape"], dtype=getattr(torch, constant["dtype"]))
            self.register_buffer(self.constants[name], empty)
        for node in nodes:
            if "layer" in node:
                self.add_module(node["layer"], LAYERS[node["kind"]](**node["arguments"]))
        self._wire(nodes, self.constants)

    def forward(self, images: Tensor, see: Callable[[Node, list[Tensor | None], Any], Any] | None = None) -> Any:
        """`see(node, inputs, result)` is called after each node, and what it returns replaces the result."""
        values: dict[str, Any] = {name: self._buffers[buffer] for name, buffer in self.constants.items()}
        values[self.source] = images
        for index, node in enumerate(self.nodes):
            inputs = [values[name] if name else None for name in node["inputs"]]
            result = getattr(self, node["layer"])(*inputs) if "layer" in node else run_node(node, self.opset, inputs)
            result = see(node, inputs, result) if see else result
            values.update(zip(node["outputs"], result if isinstance(result, tuple) else [result], strict=False))
            for name in node["inputs"]:
                if self._last_use[name] == index and name not in self.results:
                    values.pop(name, None)
        results = tuple(values[name] for name in self.results)
        return results[0] if len(results) == 1 else results

    def rewire(self, nodes: list[Node], constants: Mapping[str, Tensor]) -> None:
        """Take other nodes, and add or replace constants. Whatever no result needs any more is dropped."""
        device = next(self.parameters()).device
        needed, staying = set(self.results), []
        for node in reversed(nodes):
            if not needed.isdisjoint(node["outputs"]):
                staying.append(node)
                needed.update(filter(None, node["inputs"]))
        buffers = {name: f"constant_{name.replace('.', ':')}" for name in constants} | self.constants
        for name, value in constants.items():
            self.register_buffer(buffers[name], value.to(device))
        self.constants = buffers
        wiring = {"nodes": staying[::-1], "constants": {name: buffers[name] for name in buffers if name in needed}}
        self.take_wiring(torch.frombuffer(bytearray(json.dumps(wiring), "ascii"), dtype=torch.uint8).to(device))

    def take_wiring(self, wiring: Tensor) -> None:
        """Become the graph that saved this `WIRING_BUFFER`. A constant that is new here is None until it is given."""
        self._wire(**json.loads(wiring.cpu().numpy().tobytes()))
        self.register_buffer(WIRING_BUFFER, wiring.clone())

    def _wire(self, nodes: list[Node], constants: dict[str, str]) -> None:
        layers = {node["layer"] for node in nodes if "layer" in node}
        for name in (self._modules.keys() - layers) | (set(self.constants.values()) - set(constants.values())):
            delattr(self, name)
        for buffer in constants.values():
            self.register_buffer(buffer, self._buffers.get(buffer))
        self.nodes, self.constants = nodes, constants
        self._last_use = {name: index for index, node in enumerate(nodes) for name in node["inputs"]}
