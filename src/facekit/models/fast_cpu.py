"""Faster training on a CPU, applied to any model from outside.

Three of torch's backward kernels take two thirds of a MobileFaceNet step: PReLU's is not vectorised, and those
of strided, global and large depthwise convolutions fall back to reference code.
"""

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# In positions. On a map of this size, a kernel larger than 3 x 3 is faster as a matrix product.
SMALL_MAP = 64


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def fast_floats(device: torch.device) -> torch.autocast:
    """A context that computes in bfloat16 where that is faster."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device))


def keep_freed_memory() -> None:
    """Stop glibc from unmapping every activation, only to fault it in again on the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 30)


class _PRelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(x, slopes)
        return torch.prelu(x, slopes)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, slopes = context.saved_tensors
        negative = torch.ops.aten.hardtanh_backward(gradient, x, -torch.inf, 0)
        of_slopes = _dot_by_channel(negative, x).to(slopes.dtype) if context.needs_input_grad[1] else None
        return torch.addcmul(gradient, negative, (slopes - 1).view(1, -1, 1, 1), out=negative), of_slopes


def _dot_by_channel(a: Tensor, b: Tensor) -> Tensor:
    """In one pass, as the gradient of the scale of a BatchNorm that changes nothing."""
    ones, wanted = torch.ones(a.shape[1], dtype=torch.promote_types(a.dtype, torch.float32)), [False, True, False]
    return torch.ops.aten.native_batch_norm_backward(a, b, ones, 0 * ones, ones, None, None, False, 0.0, wanted)[1]


class _StridedDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.geometry, context.has_bias = geometry, bias is not None
        return functional.conv2d(x, weight, bias, *geometry)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        stride, padding, dilation, groups = context.geometry
        geometry = ([groups], stride, padding, dilation, False, [0, 0], groups)
        backward = torch.ops.aten.convolution_backward
        # Only its shape and layout are read.
        stand_in = torch.empty_like(x, dtype=torch.float32)
        of_x = backward(gradient.float(), stand_in, weight.float(), *geometry, [True, False, False])[0]
        _, of_weight, of_bias = backward(gradient, x, weight, *geometry, [False, True, context.has_bias])
        return of_x.to(x.dtype), of_weight, of_bias if context.has_bias else None, None, None, None, None


class FastCpuBackward(TorchFunctionMode):
    """Run a forward pass inside this, and its backward pass gives the same gradients sooner."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.prelu, torch.conv2d) and not kwargs:
            x, weight = args[:2]
            if x.is_cpu and x.ndim == 4 and (x.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
                if func is torch.prelu and len(weight) == x.shape[1]:
                    return _PRelu.apply(x, weight.to(x.dtype))
                if len(args) == 7 and args[6] == x.shape[1] == len(weight):
                    return _depthwise(*args)
        return func(*args, **(kwargs or {}))


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *rest: Any) -> Tensor:
    if weight.shape[2:] == x.shape[2:] and padding == (0, 0):
        pooled = (x * weight[:, 0].to(x.dtype)).sum((2, 3), keepdim=True)
        return pooled if bias is None else pooled + bias.to(x.dtype).view(-1, 1, 1)
    large_kernel = weight[0].numel() > 9 and x[0, 0].numel() <= SMALL_MAP
    if large_kernel and isinstance(padding, tuple):
        return _by_matrices(x, weight, bias, stride, padding, rest[0])
    if x.dtype == torch.bfloat16 and isinstance(stride, tuple) and max(stride) > 1:
        bias = None if bias is None else bias.to(x.dtype)
        return _StridedDepthwise.apply(x, weight.to(x.dtype), bias, stride, padding, *rest)
    return functional.conv2d(x, weight, bias, stride, padding, *rest)


def _by_matrices(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """A depthwise convolution as one matrix for each channel, from every position of the map to every other."""
    taps = _taps(x.shape[2:], weight.shape[2:], *geometry)
    matrices = (weight.flatten(1) @ taps.flatten(1).to(weight.dtype)).unflatten(1, (taps.shape[1], -1))
    result = (x.flatten(2).transpose(0, 1).contiguous() @ matrices).permute(1, 2, 0).contiguous()
    result = result if bias is None else result + bias.to(result.dtype)
    return result.unflatten(1, taps.shape[2:]).movedim(-1, 1)


@functools.cache
def _taps(size: torch.Size, kernel: torch.Size, *geometry: Any) -> Tensor:
    """[weight, input position, output row, output column]: 1 where that weight joins the two."""
    impulses, kernels = (torch.eye(shape.numel()).view(-1, 1, *shape) for shape in (size, kernel))
    return functional.conv2d(impulses, kernels, None, *geometry).transpose(0, 1).float().contiguous()
