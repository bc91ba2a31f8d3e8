"""Operators that have no torch function here, run by ONNX's own reference code."""

from typing import Any

import torch
from onnx import helper
from torch import Tensor

from facekit.runtime.constants import evaluate_node


def make_node(node: dict[str, Any]) -> Any:
    """The ONNX node for a node given as plain data."""
    attributes = {
        name: helper.make_tensor("", **value) if isinstance(value, dict) else value
        for name, value in node["attributes"].items()
    }
    return helper.make_node(node["op"], node["inputs"], node["outputs"], **attributes)


class _Foreign(torch.autograd.Function):
    """The values are exact. The gradient passes straight through, which is enough to train the layers before it."""

    @staticmethod
    def forward(context: Any, source: Tensor, result: Tensor) -> Tensor:
        return result.to(source)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def run_foreign(node: dict[str, Any], opset: int, inputs: list[Tensor | None]) -> tuple[Tensor, ...]:
    given = {name: value for name, value in zip(node["inputs"], inputs, strict=True) if value is not None}
    feeds = {name: (x.float() if x.is_floating_point() else x).detach().cpu().numpy() for name, x in given.items()}
    arrays = evaluate_node(make_node(node), feeds, opset)
    device = next((value.device for value in given.values()), None)
    first, *rest = (torch.tensor(array, device=device) for array in arrays)
    learning = [value for value in given.values() if value.requires_grad]
    if learning and first.is_floating_point():
        if first.shape != learning[0].shape:
            raise NotImplementedError(f"the operator {node['op']}")
        first = _Foreign.apply(learning[0], first)
    return first, *rest
