import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from facekit.core.errors import FacekitError, check_share
from facekit.core.rounding import AS_ON_PAPER
from facekit.pruning.device import Device
from facekit.pruning.graph.layers import Layer, weighted
from facekit.pruning.graph.surgery import ChannelGroup
from facekit.pruning.subject import Subject

Scores = dict[ChannelGroup, Tensor]


def floor_share(share: float, count: int) -> int:
    return math.floor(share * count + AS_ON_PAPER)


def ranking(scores: Tensor) -> Tensor:
    """Channels from best to worst. Ties go to the lower index."""
    return scores.cpu().argsort(descending=True, stable=True)


def best(scores: Tensor, count: int) -> Tensor:
    return ranking(scores)[:count].sort().values


def width_at(rate: float, width: int) -> int:
    return max(1, width - floor_share(rate, width))


def filter_scores(subject: Subject, group: ChannelGroup, score: Callable[[Tensor], Tensor]) -> Tensor:
    """Sum a score of [filter, weight] over the group's target layers."""
    parts = [
        score(weighted(subject.model, member.layer).weight.detach().flatten(1))[member.index].sum(1)
        for member in subject.filters(group)
    ]
    return torch.stack(parts).sum(0)


class Criterion(ABC):
    """Scores channels. It never cuts or trains, and keeps nothing between calls. Only `scores` is required.

    To write one, subclass `RateCriterion`, which shows an example.
    """

    # Score each group on the model as pruned so far, not on the intact one.
    sequential: ClassVar[bool] = False

    @abstractmethod
    def scores(self, subject: Subject, groups: list[ChannelGroup]) -> Scores:
        """One score for each channel of each group. Higher scores stay."""

    def own_width(self, subject: Subject, group: ChannelGroup, scores: Tensor) -> int:
        """How many channels stay when no budget decides."""
        raise FacekitError(f"{type(self).__name__} has no amounts of its own: set a budget")

    def targets(self, select: Callable[[list[Layer]], list[Layer]], layers: list[Layer], device: Device) -> list[Layer]:
        """`select` applies the user's `layers` settings to the layers that the method usually takes."""
        return select([layer for layer in layers if not layer.depthwise])

    def weight_masks(self, subject: Subject) -> dict[str, Tensor]:
        """By layer, the single weights to keep. The others are set to zero."""
        return {}

    @property
    def starts_afresh(self) -> bool:
        """Whether a layer that shrinks gets new weights in place of its best filters."""
        return False


@dataclass
class RateCriterion(Criterion):
    """A criterion that, when no budget is set, removes the share `rate` of the channels of every target layer.

    Example, which keeps the filters whose weights vary most:

        class Spread(RateCriterion):
            def scores(self, subject, groups):
                return {group: filter_scores(subject, group, lambda filters: filters.std(1)) for group in groups}
    """

    rate: float = 0.3

    def __post_init__(self) -> None:
        check_share("rate", self.rate)

    def own_width(self, subject: Subject, group: ChannelGroup, scores: Tensor) -> int:
        return width_at(self.rate, group.width)
