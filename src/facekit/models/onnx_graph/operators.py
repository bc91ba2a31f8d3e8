"""ONNX operators without weights, as torch functions of (attributes, *inputs)."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn import functional

Attributes = dict[str, Any]

_TYPES = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.INT64: torch.int64,
    onnx.TensorProto.BOOL: torch.bool,
}


def _setting(attributes: Attributes, name: str, value: Tensor | None, default: Any = None) -> Any:
    """Later opsets moved many attributes into inputs."""
    return attributes.get(name, default) if value is None else value.tolist()


def symmetric_padding(attributes: Attributes) -> list[int]:
    pads = attributes.get("pads", [0, 0, 0, 0])
    if pads[:2] != pads[2:]:
        raise NotImplementedError("an average over uneven padding")
    return pads[:2]


def _window(attributes: Attributes) -> dict[str, Any]:
    return {
        "kernel_size": attributes["kernel_shape"],
        "stride": attributes.get("strides", 1),
        "padding": symmetric_padding(attributes),
        "ceil_mode": bool(attributes.get("ceil_mode", 0)),
    }


def _reshape(attributes: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    copies_zero = not attributes.get("allowzero", 0)
    return x.reshape([x.shape[i] if n == 0 and copies_zero else n for i, n in enumerate(shape.tolist())])


def _slice(attributes: Attributes, x: Tensor, *inputs: Tensor | None) -> Tensor:
    given = dict(zip(("starts", "ends", "axes", "steps"), inputs, strict=False))
    starts, ends = (_setting(attributes, name, given.get(name)) for name in ("starts", "ends"))
    axes = _setting(attributes, "axes", given.get("axes"), range(len(starts)))
    steps = _setting(attributes, "steps", given.get("steps"), [1] * len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        x = torch.ops.aten.slice(x, axis, start, end, step)
    return x


def _unsqueeze(attributes: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    new_axes = _setting(attributes, "axes", axes)
    for axis in sorted(axis % (x.ndim + len(new_axes)) for axis in new_axes):
        x = x.unsqueeze(axis)
    return x


def _squeeze(attributes: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = _setting(attributes, "axes", axes)
    return x.squeeze() if chosen is None else x.squeeze(chosen)


def _split(attributes: Attributes, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, parts = attributes.get("axis", 0), _setting(attributes, "split", sizes)
    return x.chunk(attributes["outputs"], axis) if parts is None else x.split(parts, axis)


def _gather(attributes: Attributes, x: Tensor, index: Tensor) -> Tensor:
    return x[(slice(None),) * (attributes.get("axis", 0) % x.ndim) + (index,)]


def _resize(
    attributes: Attributes, x: Tensor, _: Tensor | None, scales: Tensor | None, sizes: Tensor | None = None
) -> Tensor:
    if sizes is not None:
        size = sizes.tolist()[2:]
    else:
        assert scales is not None
        size = [int(side * scale) for side, scale in zip(x.shape[2:], scales.tolist()[2:], strict=True)]
    if attributes.get("mode", "nearest") == "nearest":
        return functional.interpolate(x, size, mode="nearest")
    corners = attributes.get("coordinate_transformation_mode") == "align_corners"
    return functional.interpolate(x, size, mode="bilinear", align_corners=corners)


def _pad(attributes: Attributes, x: Tensor, pads: Tensor | None = None, fill: Tensor | None = None) -> Tensor:
    amounts = _setting(attributes, "pads", pads)
    last_axis_first = [amounts[axis + end] for axis in reversed(range(x.ndim)) for end in (0, x.ndim)]
    if (mode := str(attributes.get("mode", "constant"))) != "constant":
        return functional.pad(x, last_axis_first[:4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))
    return functional.pad(x, last_axis_first, value=_setting(attributes, "value", fill, 0))


def _clip(attributes: Attributes, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x.clamp(_setting(attributes, "min", low), _setting(attributes, "max", high))


def _softmax(attributes: Attributes, x: Tensor) -> Tensor:
    if attributes["opset"] >= 13:
        return x.softmax(attributes.get("axis", -1))
    return x.flatten(attributes.get("axis", 1)).softmax(-1).view_as(x)


def _flatten(attributes: Attributes, x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[: attributes.get("axis", 1)]), -1)


def _gemm(attributes: Attributes, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    product = (a.T if attributes.get("transA") else a) @ (b.T if attributes.get("transB") else b)
    return attributes.get("alpha", 1) * product + (0 if c is None else attributes.get("beta", 1) * c)


def _layer_norm(attributes: Attributes, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    return functional.layer_norm(x, scale.shape, scale, shift, attributes.get("epsilon", 1e-5))


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda attributes, x, axes=None: reduce(
        x, dim=_setting(attributes, "axes", axes), keepdim=bool(attributes.get("keepdims", 1))
    )


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: function(*inputs)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": _plain(torch.abs),
    "Add": _plain(operator.add),
    "AveragePool": lambda a, x: functional.avg_pool2d(
        x, **_window(a), count_include_pad=bool(a.get("count_include_pad", 0))
    ),
    "Cast": lambda a, x: x.to(_TYPES[a["to"]]),
    "Clip": _clip,
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]),
    "Conv": lambda a, x, weight, bias=None: functional.conv2d(
        x, weight, bias, a.get("strides", 1), symmetric_padding(a), a.get("dilations", 1), a.get("group", 1)
    ),
    "Cos": _plain(torch.cos),
    "Div": lambda _, x, y: x.div(y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Dropout": lambda _, x, *__: x,
    "Elu": lambda a, x: functional.elu(x, a.get("alpha", 1.0)),
    "Equal": _plain(torch.eq),
    "Erf": _plain(torch.erf),
    "Exp": _plain(torch.exp),
    "Expand": lambda _, x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape.tolist()))),
    "Flatten": _flatten,
    "Floor": _plain(torch.floor),
    "Gather": _gather,
    "Gelu": lambda a, x: functional.gelu(x, approximate=a.get("approximate", "none")),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda _, x: x.mean((2, 3), keepdim=True),
    "GlobalMaxPool": lambda _, x: x.amax((2, 3), keepdim=True),
    "HardSigmoid": lambda a, x: (a.get("alpha", 0.2) * x + a.get("beta", 0.5)).clamp(0, 1),
    "HardSwish": _plain(functional.hardswish),
    "Identity": lambda _, x: x,
    "LRN": lambda a, x: functional.local_response_norm(
        x, a["size"], a.get("alpha", 1e-4), a.get("beta", 0.75), a.get("bias", 1.0)
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda a, x: functional.leaky_relu(x, a.get("alpha", 0.01)),
    "MatMul": _plain(torch.matmul),
    "Max": lambda _, *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": lambda a, x: functional.max_pool2d(x, **_window(a), dilation=a.get("dilations", 1)),
    "Min": lambda _, *parts: functools.reduce(torch.minimum, parts),
    "Mish": _plain(functional.mish),
    "Mul": _plain(operator.mul),
    "Neg": _plain(torch.neg),
    "PRelu": lambda _, x, slope: torch.where(x < 0, x * slope, x),
    "Pad": _pad,
    "Pow": _plain(torch.pow),
    "Reciprocal": _plain(torch.reciprocal),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Relu": _plain(torch.relu),
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda a, x: torch.tensor(x.shape[a.get("start") : a.get("end")], device=x.device),
    "Sigmoid": _plain(torch.sigmoid),
    "Sin": _plain(torch.sin),
    "Slice": _slice,
    "Softmax": _softmax,
    "Softplus": _plain(functional.softplus),
    "Split": _split,
    "Sqrt": _plain(torch.sqrt),
    "Squeeze": _squeeze,
    "Sub": _plain(operator.sub),
    "Sum": lambda _, *parts: functools.reduce(operator.add, parts),
    "Tanh": _plain(torch.tanh),
    "Transpose": lambda a, x: x.permute(a.get("perm", list(reversed(range(x.ndim))))),
    "Unsqueeze": _unsqueeze,
    "Where": _plain(torch.where),
}
