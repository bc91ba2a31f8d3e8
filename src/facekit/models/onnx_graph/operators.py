"""ONNX operators without weights, as torch functions of (attributes, *inputs).

For a variant that it does not cover, each raises NotImplementedError, and ONNX's reference code takes over.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from facekit.models.onnx_graph.windows import Attributes, average_pool, convolve, max_pool, resize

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


def _reshape(attributes: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    copies_zero = not attributes.get("allowzero", 0)
    return x.reshape([x.shape[i] if n == 0 and copies_zero else n for i, n in enumerate(shape.tolist())])


def _slice(attributes: Attributes, x: Tensor, *inputs: Tensor | None) -> Tensor:
    given = dict(zip(("starts", "ends", "axes", "steps"), inputs, strict=False))
    starts, ends = (_setting(attributes, name, given.get(name)) for name in ("starts", "ends"))
    axes = _setting(attributes, "axes", given.get("axes"), range(len(starts)))
    steps = _setting(attributes, "steps", given.get("steps"), [1] * len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0:
            # torch only steps forwards. Position i of the flipped axis is position -1 - i of this one.
            x, start, end, step = x.flip(axis), -1 - max(start, -x.shape[axis]), -1 - end, -step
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


def _pad(
    attributes: Attributes,
    x: Tensor,
    pads: Tensor | None = None,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    amounts, before, after = _setting(attributes, "pads", pads), [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(range(x.ndim) if axes is None else axes.tolist()):
        before[axis], after[axis] = amounts[index], amounts[index + len(amounts) // 2]
    mode, value = attributes.get("mode", "constant"), attributes.get("value", 0) if fill is None else fill.item()
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        size, (more_first, more_last) = x.shape[axis], (max(first, 0), max(last, 0))
        if first == last == 0:
            continue
        if mode == "constant":
            x = functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [more_first, more_last], value=value)
            x = x.narrow(axis, more_first - first, size + first + last)
        else:
            # Negative amounts crop, before anything is mirrored or repeated.
            kept = np.arange(more_first - first, size - more_last + last)
            x = x.index_select(axis, torch.tensor(np.pad(kept, (more_first, more_last), mode), device=x.device))
    return x


def _cast(attributes: Attributes, x: Tensor) -> Tensor:
    if attributes["to"] not in _TYPES:
        raise NotImplementedError(f"a Cast to {onnx.TensorProto.DataType.Name(attributes['to'])}")
    return x.to(_TYPES[attributes["to"]])


def _filled(attributes: Attributes, shape: Tensor) -> Tensor:
    value = attributes.get("value", {"data_type": onnx.TensorProto.FLOAT, "vals": [0]})
    if value["data_type"] not in _TYPES:
        raise NotImplementedError(f"a ConstantOfShape of {onnx.TensorProto.DataType.Name(value['data_type'])}")
    return torch.full(shape.tolist(), value["vals"][0], dtype=_TYPES[value["data_type"]], device=shape.device)


def _running_sum(attributes: Attributes, x: Tensor, axis: Tensor) -> Tensor:
    along = int(axis)
    sums = x.flip(along).cumsum(along).flip(along) if attributes.get("reverse") else x.cumsum(along)
    return (sums - x if attributes.get("exclusive") else sums).to(x.dtype)


def _dropout(_: Attributes, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> Any:
    if training:
        raise NotImplementedError("a Dropout in training mode")
    return x, x.new_ones((), dtype=torch.bool).expand(x.shape)


def _local_response(attributes: Attributes, x: Tensor) -> Tensor:
    if attributes["size"] % 2 == 0:
        raise NotImplementedError("an LRN of even size")  # torch centres its window on the other side.
    settings = (attributes.get(name, default) for name, default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)))
    return functional.local_response_norm(x, attributes["size"], *settings)


def _clip(attributes: Attributes, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    limits = _setting(attributes, "min", low), _setting(attributes, "max", high)
    return x if limits == (None, None) else x.clamp(*limits)


def _softmax(attributes: Attributes, x: Tensor) -> Tensor:
    if attributes["opset"] >= 13:
        return x.softmax(attributes.get("axis", -1))
    return x.flatten(attributes.get("axis", 1)).softmax(-1).view_as(x)


def _flatten(attributes: Attributes, x: Tensor) -> Tensor:
    axis = attributes.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _gemm(attributes: Attributes, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    product = (a.mT if attributes.get("transA") and a.ndim > 1 else a) @ (b.T if attributes.get("transB") else b)
    return attributes.get("alpha", 1) * product + (0 if c is None else attributes.get("beta", 1) * c)


def _layer_norm(attributes: Attributes, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Any:
    shape, epsilon = x.shape[attributes.get("axis", -1) :], attributes.get("epsilon", 1e-5)
    if scale.shape == shape and (shift is None or shift.shape == shape):
        y = functional.layer_norm(x, shape, scale, shift, epsilon)
    else:
        y = functional.layer_norm(x, shape, eps=epsilon) * scale + (0 if shift is None else shift)
    if attributes["outputs"] == 1:
        return y
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return y, mean, (variance + epsilon).rsqrt()


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(attributes: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
        chosen = _setting(attributes, "axes", axes)
        if not chosen and attributes.get("noop_with_empty_axes"):
            return reduce(x[None], dim=0)
        return reduce(x, dim=chosen or list(range(x.ndim)), keepdim=bool(attributes.get("keepdims", 1))).to(x.dtype)

    return run


def _power(_: Attributes, x: Tensor, exponent: Tensor) -> Tensor:
    return (result := x**exponent).to(result.dtype if x.is_floating_point() else x.dtype)


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: function(*inputs)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": _plain(torch.abs),
    "Add": _plain(operator.add),
    "AveragePool": average_pool,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]),
    "ConstantOfShape": _filled,
    "Conv": convolve,
    "Cos": _plain(torch.cos),
    "CumSum": _running_sum,
    "Div": lambda _, x, y: x.div(y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Dropout": _dropout,
    "Einsum": lambda a, *factors: torch.einsum(a["equation"], *factors),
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
    "GlobalAveragePool": lambda _, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda _, x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda a, x: (a.get("alpha", 0.2) * x + a.get("beta", 0.5)).clamp(0, 1),
    "HardSwish": _plain(functional.hardswish),
    "Identity": lambda _, x: x,
    "InstanceNormalization": lambda a, x, scale, shift: functional.group_norm(
        x, len(scale), scale, shift, a.get("epsilon", 1e-5)
    ),
    "LRN": _local_response,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda a, x: functional.leaky_relu(x, a.get("alpha", 0.01)),
    "Log": _plain(torch.log),
    "MatMul": _plain(torch.matmul),
    "Max": lambda _, *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": max_pool,
    "Min": lambda _, *parts: functools.reduce(torch.minimum, parts),
    "Mish": _plain(functional.mish),
    "Mul": _plain(operator.mul),
    "Neg": _plain(torch.neg),
    "Not": _plain(torch.logical_not),
    "PRelu": lambda _, x, slope: torch.where(x < 0, x * slope, x),
    "Pad": _pad,
    "Pow": _power,
    "Reciprocal": _plain(torch.reciprocal),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Relu": _plain(torch.relu),
    "Reshape": _reshape,
    "Resize": resize,
    "Shape": lambda a, x: torch.tensor(x.shape[a.get("start") : a.get("end")], dtype=torch.int64, device=x.device),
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
    "Tile": lambda _, x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda a, x: x.permute(a.get("perm", list(reversed(range(x.ndim))))),
    "Unsqueeze": _unsqueeze,
    "Where": _plain(torch.where),
}
