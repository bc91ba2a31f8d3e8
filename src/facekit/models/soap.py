"""SOAP (Vyas and others, 2024): Adam in the eigenbasis of each layer's gradient covariance.

It gains most where steps are few: in a recovery of minutes, or in training on a CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from facekit.models.fast_cpu import has_fast_bfloat16

MOMENTUM, MEMORY = 0.9, 0.99
REFRESH_STEPS = 25
# Rotating a longer side would cost more than it gains.
MAX_SIDE = 1200
# Slopes, normalisation scales and class centres take plain Adam, at this share of the rate.
VECTOR_RATE = 0.3

State = dict[str, Any]


class Soap(torch.optim.Optimizer):
    """Takes named parameters. A layer's weight and bias step as one matrix, by `lr` times the weights' first size."""

    def __init__(self, params: ParamsT, lr: float = 0.01) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        waiting = {
            name: (parameter, group["lr"])
            for group in self.param_groups
            for name, parameter in zip(group.get("param_names", ()), group["params"], strict=True)
            if parameter.grad is not None
        }
        for name in [name for name, (x, _) in waiting.items() if x.ndim > 1 and name.rpartition(".")[2] == "weight"]:
            (weight, lr), (bias, _) = waiting.pop(name), waiting.pop(f"{name.removesuffix('weight')}bias", (None, 0))
            _step_layer(self.state[weight], weight, bias, lr)
        for parameter, lr in waiting.values():
            state = self.state[parameter]
            if not state:
                state.update(steps=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
            state["steps"] += 1
            parameter.sub_(_adam_direction(state, parameter.grad, 1e-8), alpha=VECTOR_RATE * lr)
        return loss


def _adam_direction(state: State, gradient: Tensor, floor: float) -> Tensor:
    state["mean"].lerp_(gradient, 1 - MOMENTUM)
    state["square"].lerp_(gradient.square(), 1 - MEMORY)
    unbias = (1 - MEMORY ** state["steps"]) ** 0.5 / (1 - MOMENTUM ** state["steps"])
    return (state["mean"] / state["square"].sqrt().add_(floor)).mul_(unbias)


def _first_state(weight: Tensor, shape: torch.Size) -> State:
    # The filters of a depthwise convolution share little.
    axes = [axis for axis in (0, 1) if shape[axis] <= MAX_SIDE and (axis or weight.shape[1] > 1)]
    size = float(weight.square().mean().sqrt()) or shape[1] ** -0.5
    return {
        "steps": 0,
        # Unrotated, the steps of a filter's many weights all push its output the same way.
        "size": size if 1 in axes else size * 4 / shape[1] ** 0.5,
        "mean": weight.new_zeros(shape),
        "square": weight.new_zeros(shape),
        "covariances": {axis: weight.new_zeros(shape[axis], shape[axis]) for axis in axes},
        "bases": {axis: torch.eye(shape[axis], device=weight.device) for axis in axes},
    }


def _step_layer(state: State, weight: Tensor, bias: Tensor | None, lr: float) -> None:
    dtype = torch.bfloat16 if has_fast_bfloat16(weight.device) else torch.float32
    parts = [x.grad.reshape(len(x), -1) for x in (weight, bias) if x is not None and x.grad is not None]
    gradient = torch.cat(parts, 1).to(dtype)
    if not state:
        state.update(_first_state(weight, gradient.shape))
    # Loading a checkpoint turns them into float32.
    bases = state["bases"] = {axis: basis.to(dtype) for axis, basis in state["bases"].items()}
    # The first gradient only finds the bases.
    if state["steps"]:
        # Just after a basis turns, the ratio can be far too large.
        direction = _adam_direction(state, _rotate(gradient, bases).float(), 1e-20).clamp_(-1, 1)
        update = _rotate(direction.to(dtype), {axis: basis.T for axis, basis in bases.items()})
        weight.sub_(update[:, : weight[0].numel()].reshape(weight.shape), alpha=lr * state["size"])
        if bias is not None:
            bias.sub_(update[:, -1], alpha=lr * state["size"])
    for axis, covariance in state["covariances"].items():
        covariance.mul_(MEMORY).add_(gradient.T @ gradient if axis else gradient @ gradient.T)
        if state["steps"] % REFRESH_STEPS == 0 or state["steps"] in (2, 5, 11):
            old = bases[axis].float()
            order, new = _eigenvectors(covariance, old, first=state["steps"] == 0)
            bases[axis], turn = new.to(dtype).contiguous(), old.T @ new
            state["mean"] = state["mean"] @ turn if axis else turn.T @ state["mean"]
            state["square"] = state["square"].index_select(axis, order)
    state["steps"] += 1


def _eigenvectors(covariance: Tensor, old: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    """The order that the old directions now have, and the new basis."""
    scaled = covariance / (covariance.diagonal().max() + 1e-30)
    if first:
        # On the CPU, since not every device has float64.
        vectors = torch.linalg.eigh(scaled.cpu().double())[1].flip(1).float()
        return torch.arange(len(old), device=old.device), vectors.to(old.device)
    # One step of power iteration follows the slowly moving eigenvectors.
    image = scaled @ old
    order = (image * old).sum(0).argsort(descending=True)
    return order, torch.linalg.qr(image[:, order])[0]


def _rotate(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        matrix = matrix @ basis if axis else basis.T @ matrix
    return matrix
