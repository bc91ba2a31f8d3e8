"""Whether an operator treats the positions along an axis each by itself. It is asked, so no list of them is kept."""

import torch
from torch import Tensor

from facekit.pruning.graph.tape import RUN_ERRORS, Step, Value


def spans(value: Value, axis: int, size: int) -> bool:
    """Whether a value holds data, and not a setting, for each of `size` positions. The axis counts from the end."""
    data = value.constant is None or value.dtype.is_floating_point or value.dtype == torch.bool
    return data and len(value.shape) >= -axis and value.shape[axis] == size


def surviving_axis(step: Step, axis: int, size: int, device: torch.device) -> int | None:
    """The axis of the outputs that loses the positions that the inputs lose, while nothing else changes."""
    generator = torch.Generator().manual_seed(0)
    # Above zero, for the sake of roots and logarithms.
    inputs = [
        (torch.rand(x.shape, generator=generator) + 0.5).to(device, x.dtype) if x.constant is None else x.constant
        for x in step.inputs
    ]
    half = torch.arange(1, size, 2, device=device)
    halved = [
        x.index_select(axis, half) if spans(value, axis, size) else x.clone()
        for x, value in zip(inputs, step.inputs, strict=True)
    ]
    try:
        pairs = list(zip(step.redo(*map(torch.clone, inputs)), step.redo(*halved), strict=True))[: len(step.outputs)]
    except RUN_ERRORS:
        return None
    axes = {_halved_axis(whole, part, size, half) for whole, part in pairs}
    return axes.pop() if len(axes) == 1 else None


def _halved_axis(whole: Tensor, part: Tensor, size: int, half: Tensor) -> int | None:
    for axis in range(-whole.ndim, 0):
        if whole.ndim == part.ndim and whole.shape[axis] == size != part.shape[axis]:
            expected = whole.index_select(axis, half).float()
            if expected.shape == part.shape and expected.allclose(part.float(), 1e-3, 1e-6, equal_nan=True):
                return axis
    return None
