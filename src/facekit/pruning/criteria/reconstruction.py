import torch
from torch import Tensor

from facekit.pruning.criteria.base import RateCriterion, Scores
from facekit.pruning.graph.surgery import ChannelGroup
from facekit.pruning.subject import Subject


class Reconstruction(RateCriterion):
    """Removes first the channels that the others predict best, weighted by their effect on the output.

    It needs no labels. Give it a budget; without one it removes the share `rate` of every layer.

    Example:
        Pruner(Reconstruction(), Budget(macs=0.5))
    """

    def scores(self, subject: Subject, groups: list[ChannelGroup]) -> Scores:
        moments = subject.moments
        return {group: elimination_order(moments[group].covariance, moments[group].sensitivity) for group in groups}


def elimination_order(covariance: Tensor, sensitivity: Tensor) -> Tensor:
    """The step at which each channel goes, removing the cheapest each time. Both are [consumer, channel, channel].

    Let x be the channels, P the inverse of their covariance, and M the sensitivity, so that an error e in x costs
    e' M e at the output.

    - What the best linear prediction of x[j] from the others misses has variance 1 / P[j, j]. Removing j and
      refitting therefore costs M[j, j] / P[j, j].
    - That prediction is x[j] - s'x, with s = P[:, j] / P[j, j]. From now on the consumer reads T x, where
      T = I - u s' and u is the j-th unit vector, so M becomes T' M T = M - s h' - h s', with
      h = M[:, j] - s M[j, j] / 2.
    - The precision of the channels that stay is the Schur complement P - s P[j, :].

    Both updates have rank two at most, so a step costs width² and not the width³ of a new inverse.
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
