"""SOAP (Vyas and others, 2024): Adam in the eigenbasis of each layer's gradient covariance.

A cut network is badly conditioned and has few minutes to recover in, which is where this beats plain Adam.
"""

import torch
from torch import Tensor

from facekit.models.fast_cpu import has_fast_bfloat16
from facekit.pruning.layers import Weighted

MOMENTUM, MEMORY = 0.9, 0.99
REFRESH_STEPS = 25
# Rotating a longer side would cost more than it gains.
MAX_SIDE = 1200


class _Side:
    """The rows or the columns of a layer's gradient: their covariance and its eigenvectors."""

    def __init__(self, size: int, like: Tensor, dtype: torch.dtype) -> None:
        self.covariance = like.new_zeros(size, size)
        self.basis = torch.eye(size, device=like.device, dtype=dtype)

    def refresh(self, first: bool) -> tuple[Tensor, Tensor]:
        """Returns the order that the old directions now have, and the turn from the old basis to the new."""
        old = self.basis.float()
        scaled = self.covariance / (self.covariance.diagonal().max() + 1e-30)
        if first:
            order, new = (
                torch.arange(len(old), device=old.device),
                torch.linalg.eigh(scaled.double())[1].flip(1),
            )
        else:
            # One step of power iteration follows the slowly moving eigenvectors.
            image = scaled @ old
            order = (image * old).sum(0).argsort(descending=True)
            new = torch.linalg.qr(image[:, order])[0]
        self.basis = new.to(self.basis.dtype).contiguous()
        return order, old.T @ new.float()


class SoapLayer:
    """Steps one layer's weight and bias as one matrix. The learning rate is relative to the weights' size."""

    def __init__(self, layer: Weighted) -> None:
        self.layer, self.steps = layer, 0
        weight = layer.weight.detach()
        self.size = float(weight.square().mean().sqrt())
        self.dtype = torch.bfloat16 if has_fast_bfloat16(weight.device) else torch.float32
        shape = (len(weight), weight[0].numel() + (layer.bias is not None))
        self.mean, self.square = weight.new_zeros(shape), weight.new_zeros(shape)
        # The filters of a grouped convolution share little.
        rotated = (getattr(layer, "groups", 1) == 1, True)
        self.sides = {
            axis: _Side(shape[axis], weight, self.dtype) for axis in (0, 1) if rotated[axis] and shape[axis] <= MAX_SIDE
        }
        if 1 not in self.sides:
            # Unrotated, the steps of a filter's many weights all push its output the same way.
            self.size *= 4 / shape[1] ** 0.5

    @torch.no_grad()
    def step(self, lr: float) -> None:
        weight, bias = self.layer.weight, self.layer.bias
        if weight.grad is None:
            return
        parts = [weight.grad.flatten(1)] + ([] if bias is None or bias.grad is None else [bias.grad[:, None]])
        gradient = torch.cat(parts, 1).to(self.dtype)
        # The first gradient only finds the bases.
        if self.steps:
            turned = self._rotate(gradient, back=False).float()
            self.mean.lerp_(turned, 1 - MOMENTUM)
            self.square.lerp_(turned.square_(), 1 - MEMORY)
            unbias = (1 - MEMORY**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
            # Just after a basis turns, the ratio can be far too large.
            direction = (self.mean / self.square.sqrt().add_(1e-20)).mul_(unbias).clamp_(-1, 1)
            update = self._rotate(direction.to(self.dtype), back=True)
            weight.sub_(update[:, : weight[0].numel()].reshape(weight.shape), alpha=lr * self.size)
            if bias is not None:
                bias.sub_(update[:, -1], alpha=lr * self.size)
        for axis, side in self.sides.items():
            side.covariance.mul_(MEMORY).add_(gradient.T @ gradient if axis else gradient @ gradient.T)
            if self.steps % REFRESH_STEPS == 0 or self.steps in (2, 5, 11):
                order, turn = side.refresh(first=self.steps == 0)
                self.mean = self.mean @ turn if axis else turn.T @ self.mean
                self.square = self.square.index_select(axis, order)
        self.steps += 1

    def _rotate(self, matrix: Tensor, back: bool) -> Tensor:
        for axis, side in self.sides.items():
            basis = side.basis.T if back else side.basis
            matrix = matrix @ basis if axis else basis.T @ matrix
        return matrix
