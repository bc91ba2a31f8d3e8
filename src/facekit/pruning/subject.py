from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from facekit.models.fast_cpu import FastCpuBackward
from facekit.pruning.allocation.damage import Moments, measure_moments
from facekit.pruning.graph.layers import Layer, weighted
from facekit.pruning.graph.surgery import ChannelGroup, Member
from facekit.pruning.probe import Probe, evaluating


@dataclass(frozen=True)
class Subject:
    """A model about to be cut, as a criterion sees it. What is costly to measure is measured once."""

    model: nn.Module
    probe: Probe
    layers: list[Layer]
    # The groups that hold a target layer, from the input on.
    groups: list[ChannelGroup]
    targets: frozenset[str]

    def filters(self, group: ChannelGroup) -> list[Member]:
        """The target layers that have a filter for each of the group's channels."""
        return [member for member in group.producers + group.followers if member.layer in self.targets]

    @cached_property
    def moments(self) -> dict[ChannelGroup, Moments]:
        return measure_moments(self.model, self.groups, self.probe)

    @cached_property
    def gradients(self) -> dict[str, Tensor]:
        """Of the task's loss for each target's weights, averaged over the calibration batches. Nothing is changed."""
        weights = {x.layer: weighted(self.model, x.layer).weight for group in self.groups for x in self.filters(group)}
        means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        with evaluating(self.model, gradients=True), torch.enable_grad():
            for batch in self.probe.batches:
                with FastCpuBackward():
                    loss = self.probe.loss(self.model, batch)
                for mean, gradient in zip(means.values(), torch.autograd.grad(loss, [*weights.values()]), strict=True):
                    mean += gradient / len(self.probe.batches)
        return means

    @cached_property
    def accuracy(self) -> float:
        return self.probe.evaluate(self.model)
