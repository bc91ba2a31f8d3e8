"""The arithmetic of putting one layer in 8 bits."""

from dataclasses import dataclass
from typing import Self

import numpy as np

# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits, and 2 * 255 * 64 is the most that fits.
# Depthwise kernels add in 32 bits everywhere.
LARGEST_WEIGHT, LARGEST_DEPTHWISE_WEIGHT = 64, 127
# A channel that was nearly silent in calibration may not be on other faces, so it gets this share of the usual range.
LEAST_RANGE = 0.1
# With fewer samples for each input, how the inputs go together is not known well enough to be used.
SAMPLES_AN_INPUT = 3


@dataclass(frozen=True)
class Rounding:
    """A layer that reads `uint8(x * balance / step + zero)`, and multiplies it by `weights * weight_steps`."""

    balance: np.ndarray
    step: float
    zero: int
    # [groups, outputs in a group, inputs in a group, kernel], as is the argument of `fit`.
    weights: np.ndarray
    weight_steps: np.ndarray
    # To be added to the bias.
    correction: np.ndarray

    @classmethod
    def fit(cls, weights: np.ndarray, inputs: np.ndarray) -> Self:
        """`inputs` are samples of what the layer reads, [sample, channel]."""
        groups, _, depth, _ = weights.shape
        balance = _balance(weights, inputs)
        weights, inputs = weights / balance.reshape(groups, 1, depth, 1), inputs * balance
        low, high = min(float(inputs.min()), 0), max(float(inputs.max()), 1e-12)
        step = (high - low) / 255
        zero = round(-low / step)
        largest = LARGEST_DEPTHWISE_WEIGHT if weights.shape[1:3] == (1, 1) and groups > 1 else LARGEST_WEIGHT
        steps = np.maximum(np.abs(weights).max((2, 3), keepdims=True), 1e-12) / largest
        whole = np.round(weights / steps)
        if weights.shape[0] == weights.shape[3] == 1 and len(inputs) >= SAMPLES_AN_INPUT * depth:
            whole = _compensated((weights / steps)[0, :, :, 0], inputs, largest).reshape(weights.shape)

        def mean_output(w: np.ndarray, x: np.ndarray) -> np.ndarray:
            return np.einsum("goik,gi->go", w, x.mean(0).reshape(groups, depth)).ravel()

        # Rounding errors do not average out where inputs have a mean, as they do after an activation.
        correction = mean_output(weights, inputs) - mean_output(whole * steps, _on_grid(inputs, step, zero))
        return cls(balance, step, zero, whole.astype(np.int8), steps.ravel(), correction)


def _compensated(weights: np.ndarray, inputs: np.ndarray, largest: int) -> np.ndarray:
    """Round [output, input] one input at a time. Those still to come make up for each error, as far as they predict
    that input, as in GPTQ (Frantar and others, 2023).
    """
    centred = inputs - inputs.mean(0)
    covariance = (centred.T @ centred).astype(np.float64)
    covariance += np.eye(len(covariance)) * (0.03 * covariance.diagonal().mean() + 1e-12)
    lower = np.linalg.cholesky(np.linalg.inv(covariance)).astype(np.float32)
    whole, errors = weights.T.copy(), np.zeros(weights.shape[::-1], np.float32)
    for index, row in enumerate(whole):
        wanted = row - lower[index, :index] @ errors[:index]
        # The zeros of a mask stay.
        row[:] = wanted.round().clip(-largest, largest) * (row != 0)
        errors[index] = (wanted - row) / lower[index, index]
    return whole.T


def _balance(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """A factor for each input channel, by which its weights are divided.

    All channels share one step, so narrow ones would get few levels. In a depthwise layer each channel's weights have
    a step of their own, and evening the channels out is free. Elsewhere it makes the weights uneven, so the two share
    the unevenness equally, as in SmoothQuant (Xiao and others, 2023).
    """
    ranges = _floored(np.maximum(inputs.max(0), 0) - np.minimum(inputs.min(0), 0))
    if weights.shape[2] == 1:
        return 1 / ranges
    rows = weights / np.maximum(np.abs(weights).max((2, 3), keepdims=True), 1e-12)
    return np.sqrt(_floored(np.abs(rows).max((1, 3)).ravel()) / ranges)


def _floored(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, LEAST_RANGE * values.mean() + 1e-12)


def _on_grid(values: np.ndarray, step: float, zero: int) -> np.ndarray:
    return np.round(values / np.float32(step)).clip(-zero, 255 - zero) * np.float32(step)
