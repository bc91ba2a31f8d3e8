import torch
from torch import Tensor

from facekit.pruning.criteria.base import RateCriterion, Scores
from facekit.pruning.graph.surgery import ChannelGroup
from facekit.pruning.subject import Subject


class Reconstruction(RateCriterion):
    """Removes first the channels that the others predict best, weighted by their effect on the output."""

    def scores(self, subject: Subject, groups: list[ChannelGroup]) -> Scores:
        moments = subject.moments
        return {group: elimination_order(moments[group].covariance, moments[group].sensitivity) for group in groups}


def elimination_order(covariance: Tensor, sensitivity: Tensor) -> Tensor:
    """The step at which each channel goes, removing the cheapest each time. Both are [consumer, channel, channel].

    Channel j, less its best prediction from the others, has variance 1 / precision[j, j]. Once it is gone, the
    channels that predict it inherit its sensitivity.
    """
    precision, sensitivity = torch.linalg.inv(covariance), sensitivity.clone()
    width = covariance.shape[1]
    steps, gone = torch.zeros(width), torch.zeros(width, dtype=torch.bool)
    for step in range(width):
        cost = (sensitivity.diagonal(dim1=1, dim2=2) / precision.diagonal(dim1=1, dim2=2)).sum(0)
        # From the end, so that ties keep the lower index.
        j = width - 1 - int(cost.masked_fill(gone, torch.inf).flip(0).argmin())
        steps[j], gone[j] = step, True
        column = precision[:, :, j, None].clone()
        share = column / column[:, j, None]
        inherited = sensitivity[:, :, j, None] - share * sensitivity[:, j, j, None, None] / 2
        sensitivity.baddbmm_(torch.cat([share, inherited], 2), torch.cat([inherited, share], 2).mT, alpha=-1)
        precision.baddbmm_(share, column.mT, alpha=-1)
    return steps
