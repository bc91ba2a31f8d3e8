import torch

from facekit.pruning.criteria.base import RateCriterion, Scores
from facekit.pruning.graph.surgery import ChannelGroup
from facekit.pruning.subject import Subject


class Random(RateCriterion):
    """The floor that any criterion must beat."""

    def scores(self, subject: Subject, groups: list[ChannelGroup]) -> Scores:
        return {group: torch.rand(group.width) for group in groups}
