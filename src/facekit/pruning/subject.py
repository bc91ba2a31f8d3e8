from dataclasses import dataclass
from functools import cached_property

from torch import nn

from facekit.pruning.allocation.damage import Moments, measure_moments
from facekit.pruning.graph.layers import Layer
from facekit.pruning.graph.surgery import ChannelGroup, Member
from facekit.pruning.probe import Probe


@dataclass(frozen=True)
class Subject:
    """A model about to be cut, as a criterion sees it."""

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
    def accuracy(self) -> float:
        return self.probe.evaluate(self.model)
