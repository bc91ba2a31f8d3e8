from facekit.pruning.criteria.base import RateCriterion, Scores, filter_scores
from facekit.pruning.graph.surgery import ChannelGroup
from facekit.pruning.subject import Subject


class Magnitude(RateCriterion):
    """The baseline: each filter's L1 norm."""

    def scores(self, subject: Subject, groups: list[ChannelGroup]) -> Scores:
        return {group: filter_scores(subject, group, lambda weight: weight.abs().sum(1)) for group in groups}
