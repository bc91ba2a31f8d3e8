"""The ONNX operators that look at neighbouring positions: convolution, pooling and resizing."""

import functools
import json
import math
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from facekit.runtime.onnx_run import runner

Attributes = dict[str, Any]


class Window:
    """A sliding window over an input of these sizes, with every default and automatic padding spelled out."""

    def __init__(self, attributes: Attributes, sizes: list[int], kernel: list[int]) -> None:
        rank = len(sizes)
        self.kernel, self.strides = kernel, attributes.get("strides", [1] * rank)
        self.dilations = attributes.get("dilations", [1] * rank)
        pads = attributes.get("pads", [0] * 2 * rank)
        self.before, self.after = list(pads[:rank]), list(pads[rank:])
        # How far `ceil_mode` lets the last window reach past the padding.
        self.overhang = [0] * rank
        for axis, (size, stride) in enumerate(zip(sizes, self.strides, strict=True)):
            span = (kernel[axis] - 1) * self.dilations[axis] + 1
            if (automatic := attributes.get("auto_pad", "")).startswith("SAME"):
                total = max((size - 1) // stride * stride + span - size, 0)
                self.before[axis] = total // 2 if automatic == "SAME_UPPER" else total - total // 2
                self.after[axis] = total - self.before[axis]
            elif attributes.get("ceil_mode"):
                padded = self.before[axis] + size + self.after[axis]
                last_start = math.ceil((padded - span) / stride) * stride
                # A window may not start in the padding.
                if last_start < self.before[axis] + size:
                    self.overhang[axis] = last_start + span - padded

    @property
    def native(self) -> bool:
        """Whether torch's pooling can do the padding itself."""
        small = all(2 * pad <= size for pad, size in zip(self.before, self.kernel, strict=True))
        return small and self.before == self.after and not any(self.overhang)

    def pad(self, x: Tensor, fill: float, overhang_fill: float) -> Tensor:
        x = functional.pad(x, _last_axis_first(self.before, self.after), value=fill)
        return functional.pad(x, _last_axis_first([0] * len(self.kernel), self.overhang), value=overhang_fill)


def _last_axis_first(before: list[int], after: list[int]) -> list[int]:
    """Padding in the order that torch takes."""
    return [amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]


def convolve(attributes: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = Window(attributes, list(x.shape[2:]), list(weight.shape[2:]))
    convolution = getattr(functional, f"conv{x.ndim - 2}d")
    return convolution(
        window.pad(x, 0, 0), weight, bias, window.strides, 0, window.dilations, attributes.get("group", 1)
    )


def max_pool(attributes: Attributes, x: Tensor) -> Tensor:
    if attributes["outputs"] > 1:
        raise NotImplementedError("a MaxPool that gives its indices")
    window = Window(attributes, list(x.shape[2:]), attributes["kernel_shape"])
    x, padding = (x, window.before) if window.native else (window.pad(x, -math.inf, -math.inf), 0)
    return getattr(functional, f"max_pool{x.ndim - 2}d")(x, window.kernel, window.strides, padding, window.dilations)


def average_pool(attributes: Attributes, x: Tensor) -> Tensor:
    window = Window(attributes, list(x.shape[2:]), attributes["kernel_shape"])
    counts_padding = bool(attributes.get("count_include_pad"))
    if x.ndim == 4 and window.native and max(window.dilations) == 1:
        return functional.avg_pool2d(x, window.kernel, window.strides, window.before, False, counts_padding)

    def sums(values: Tensor, fill: float) -> Tensor:
        channels, convolution = values.shape[1], getattr(functional, f"conv{x.ndim - 2}d")
        ones = values.new_ones(channels, 1, *window.kernel)
        return convolution(window.pad(values, fill, 0), ones, None, window.strides, 0, window.dilations, channels)

    return sums(x, 0) / sums(torch.ones_like(x[:1, :1]), counts_padding)


def resize(attributes: Attributes, x: Tensor, *inputs: Tensor | None) -> Tensor:
    """Each axis in turn: every output position is a weighted sum of a few input positions."""
    attributes = dict(attributes)
    opset, _, axes = attributes.pop("opset"), attributes.pop("outputs"), attributes.pop("axes", range(x.ndim))
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotImplementedError("a Resize that crops or keeps the aspect ratio")
    # Scales are floats and sizes are integers. The one that is not used is missing or empty.
    amounts = [value for value in inputs if value is not None and value.numel()][-1].tolist()
    taps = {
        axis % x.ndim: _taps(json.dumps(attributes), opset, x.shape[axis], amount)
        for axis, amount in zip(axes, amounts, strict=True)
        if amount != (x.shape[axis] if isinstance(amount, int) else 1)
    }
    if set(taps) == {2, 3} and x.ndim == 4 and all(_repeats(taps[axis][0], x.shape[axis]) for axis in taps):
        # What feature pyramids do, several times as fast.
        return functional.interpolate(x, [taps[axis][0].shape[1] for axis in (2, 3)], mode="nearest")
    for axis, (positions, weights) in taps.items():
        along = [-1, *[1] * (x.ndim - axis - 1)]
        terms = [
            x.index_select(axis, torch.tensor(where, device=x.device)) * x.new_tensor(weight).view(along)
            for where, weight in zip(positions, weights, strict=True)
        ]
        x = sum(terms[1:], terms[0])
    return x


def _repeats(positions: np.ndarray, size: int) -> bool:
    return np.array_equal(positions, [np.arange(size).repeat(positions.shape[1] // size)])


@functools.lru_cache(maxsize=256, typed=True)
def _taps(attributes: str, opset: int, size: int, amount: float) -> tuple[np.ndarray, np.ndarray]:
    """Positions and weights, [tap, output]. Resizing an identity matrix in ONNX Runtime gives them for any mode."""
    by_size = isinstance(amount, int)
    amounts = np.array([1, 1, amount, size], np.int64) if by_size else np.array([1, 1, amount, 1], np.float32)
    inputs = ["amounts"] if opset < 11 else ["nothing"] * (1 + by_size) + ["amounts"]
    graph = helper.make_graph(
        [helper.make_node("Resize", ["x", *inputs], ["y"], **json.loads(attributes))],
        "resize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(amounts, "amounts"), numpy_helper.from_array(np.zeros(0, np.float32), "nothing")],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    matrix = runner(model)(np.eye(size, dtype=np.float32)[None, None])[0][0, 0].T
    positions = np.argsort(matrix == 0, axis=0, kind="stable")[: np.count_nonzero(matrix, axis=0).max()]
    return positions, np.take_along_axis(matrix, positions, axis=0)
