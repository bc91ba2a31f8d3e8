"""How much the model's output moves when channels go and the next layers are refitted without them.

At each consumer, a removed channel is replaced by its best linear prediction from those that stay. What that
prediction misses reaches the output through the gradient of a random projection of the output.

For a random direction v with unit variance, the mean of (v'd)² is |d|², so one backward pass from v gives a gradient g
with which a change e in the channels moves the output by (g'e)² on average, to first order.

Order the channels by rank and factor their covariance as L L'. The components z = inverse(L) (x - mean) are
uncorrelated, and z[t] is what channel t adds to those before it. Keeping k channels and predicting the others from them
sets z[k:] to zero, so g'e is the sum over t >= k of z[t] (L'g)[t]. One running sum from the end gives it for every k.

The terms are squared before they are added. Their products average to little, but bring noise, and under a
normalisation they cancel the rest: to first order, losing every channel only scales the output, and looks harmless.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from facekit.core.parallel import progress
from facekit.models.fast_cpu import FastCpuBackward, fast_floats
from facekit.pruning.graph.surgery import ChannelGroup, Member
from facekit.pruning.probe import Probe, evaluating, layer_inputs, watching

ROWS_A_PICTURE = 64
# A deep cut does more than first order predicts, by about this power of the share that stays.
DEEP_CUT = 0.25


@dataclass(frozen=True)
class Moments:
    """Second moments over a group's channels, one matrix for each consumer."""

    mean: Tensor
    covariance: Tensor
    # Of the output's gradient with respect to the channels.
    sensitivity: Tensor


def _by_channel(values: Tensor, member: Member, convolution: bool) -> Tensor:
    """[sample, position, channel]"""
    values = values.movedim(1, -1) if convolution else values
    if not member.index.equal(torch.arange(values.shape[-1])[:, None]):
        values = values[..., member.index.T]
    return values.reshape(len(values), -1, len(member.index))


def _observe(
    model: nn.Module, groups: Sequence[ChannelGroup], probe: Probe, batches: Sequence[Tensor], label: str
) -> Iterator[dict[Member, tuple[Tensor, Tensor]]]:
    """For each batch, what every consumer read, and the gradient with respect to it."""
    members = [member for group in groups for member in group.consumers]
    generator = torch.Generator().manual_seed(0)
    for images in progress(batches, label, len(batches)):
        with evaluating(model, gradients=False), torch.enable_grad(), FastCpuBackward():
            with fast_floats(images.device), layer_inputs(model, {member.layer for member in members}) as read:
                output = model(images.detach().requires_grad_())
            signal = probe.signal(output, output)
            direction = torch.randn(signal.shape, generator=generator).to(signal)
        gradients = dict(zip(read, torch.autograd.grad(signal, [*read.values()], direction), strict=True))
        seen = {}
        for member in members:
            convolution = isinstance(model.get_submodule(member.layer), nn.Conv2d)
            seen[member] = (
                _by_channel(read[member.layer].detach(), member, convolution),
                _by_channel(gradients[member.layer], member, convolution),
            )
        yield seen


def measure_moments(model: nn.Module, groups: Sequence[ChannelGroup], probe: Probe) -> dict[ChannelGroup, Moments]:
    sums: dict[Member, list[Tensor]] = {}
    for seen in _observe(model, groups, probe, probe.pieces, "Scoring channels"):
        for member, (values, gradients) in seen.items():
            rows = torch.randperm(values[..., 0].numel())[: ROWS_A_PICTURE * len(values)]
            x, g = (both[rows // values.shape[1], rows % values.shape[1]].float() for both in (values, gradients))
            if member not in sums:
                # Sums about a rough mean lose few digits.
                sums[member] = [x.mean(0), *(x.new_zeros(x.shape[1:] * rank) for rank in (0, 1, 2, 2))]
            origin, count, total, square, sensitivity = sums[member]
            x = x - origin
            count += len(x)
            total += x.sum(0)
            square.addmm_(x.T, x)
            sensitivity.addmm_(g.T, g, alpha=values.shape[1])
    return {group: _moments([sums[member] for member in group.consumers]) for group in groups}


def _moments(sums: list[list[Tensor]]) -> Moments:
    origin, count, total, square, sensitivity = (torch.stack(parts).cpu().double() for parts in zip(*sums, strict=True))
    mean, count = total / count[:, None], count[:, None, None]
    covariance = square / count - mean[:, :, None] * mean[:, None, :]
    variance = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
    # With few rows for each channel, channels look more predictable than they are.
    shrinkage = 1e-4 + 0.1 * mean.shape[1] / count[:, 0]
    floor = 1e-8 * variance.mean(1, keepdim=True) + 1e-20
    return Moments(origin + mean, covariance + torch.diag_embed(shrinkage * variance + floor), sensitivity / count)


def damage_curves(
    model: nn.Module, probe: Probe, moments: dict[ChannelGroup, Moments], rankings: dict[ChannelGroup, Tensor]
) -> dict[ChannelGroup, Tensor]:
    """`curve[k]` is the predicted squared output error with only the first k channels of the ranking."""
    bases = {}
    for group, ranking in rankings.items():
        # In the Cholesky basis, component t is what channel t adds to the channels before it.
        factors = torch.linalg.cholesky(moments[group].covariance[:, ranking][:, :, ranking])
        identity = torch.eye(group.width, dtype=factors.dtype)
        inverses = torch.linalg.solve_triangular(factors, identity, upper=False)
        back = ranking.argsort()
        for member, *basis in zip(
            group.consumers, moments[group].mean, inverses.mT[:, back], factors[:, back], strict=True
        ):
            bases[member] = [matrix.to(probe.example) for matrix in basis]
    errors: dict[ChannelGroup, list[Tensor]] = {group: [] for group in rankings}
    pieces = probe.pieces
    for seen in _observe(model, list(rankings), probe, pieces[: max(1, len(pieces) // 3)], "Predicting damage"):
        for group in rankings:
            effects = []
            for member in group.consumers:
                (values, gradients), (mean, to_components, to_channels) = seen[member], bases[member]
                effects.append(((values - mean) @ to_components).mul_(gradients.float() @ to_channels).sum(1))
            errors[group].append(torch.stack(effects).sum(0).square().cpu())
    return {group: _curve(torch.cat(parts).mean(0)) for group, parts in errors.items()}


def _curve(by_component: Tensor) -> Tensor:
    kept_share = torch.arange(len(by_component)).clamp(min=1) / len(by_component)
    return torch.cat([by_component.flip(0).cumsum(0).flip(0) / kept_share**DEEP_CUT, torch.zeros(1)])


def position_weights(
    model: nn.Module, names: list[str], probe: Probe, batches: list[Tensor]
) -> dict[str, list[Tensor]]:
    """For each convolution and batch, how much every position of its output moves the model's. They add up to 1."""
    outputs: dict[str, Tensor] = {}
    parts: dict[str, list[Tensor]] = {name: [] for name in names if isinstance(model.get_submodule(name), nn.Conv2d)}
    for batch in progress(batches, "Weighing positions", len(batches)):
        with evaluating(model, gradients=False), torch.enable_grad():
            with watching(model, list(parts), lambda name, _, output: outputs.__setitem__(name, output)):
                output = model(batch.detach().requires_grad_())
            signal = probe.signal(output, output)
        gradients = torch.autograd.grad(signal, list(outputs.values()), torch.randn_like(signal))
        for name, gradient in zip(outputs, gradients, strict=True):
            parts[name].append(gradient.square().sum(1).sqrt().flatten().cpu())

    def shares(by_batch: list[Tensor]) -> list[Tensor]:
        weights = torch.cat(by_batch)
        weights += 0.1 * weights.mean() + 1e-30
        return list((weights / weights.sum()).split([len(x) for x in by_batch]))

    return {name: shares(by_batch) for name, by_batch in parts.items()}


def damage_meter(
    parent: nn.Module, probe: Probe, batches: Sequence[Tensor], rough: bool = False
) -> Callable[[nn.Module], float]:
    """Gives the mean squared distance between a model's outputs and the parent's, in the unit of the curves.

    If `rough`, it may compute in bfloat16, which adds about 0.001.
    """

    @torch.no_grad()
    def outputs(model: nn.Module) -> list[Any]:
        with evaluating(model), fast_floats(probe.example.device) if rough else nullcontext():
            return [model(images) for images in batches]

    wanted = outputs(parent)

    def damage(model: nn.Module) -> float:
        misses = [probe.miss(*pair) for pair in zip(outputs(model), wanted, strict=True)]
        return float(torch.cat(misses).square().sum(1).mean())

    return damage


def measured_damage(model: nn.Module, parent: nn.Module, probe: Probe) -> float:
    return damage_meter(parent, probe, probe.pieces)(model)
