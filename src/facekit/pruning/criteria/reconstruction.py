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

    Both updates have rank two at most, and a step needs only the diagonals and one column. So the updates are kept as
    factors, and applied to that column alone.
    """
    # Not `inv`: on several threads, MKL fails or hangs on a batch of large matrices.
    precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    width = covariance.shape[1]
    steps, gone = torch.zeros(width), torch.zeros(width, dtype=torch.bool)
    own_precision, own_sensitivity = (x.diagonal(dim1=1, dim2=2).clone() for x in (precision, sensitivity))
    # For each step so far, s, h and P[j, j].
    shares, heirs, pivots = torch.zeros_like(precision), torch.zeros_like(precision), torch.zeros_like(own_precision)
    for step in range(width):
        cost = (own_sensitivity / own_precision).sum(0)
        # From the end, so that ties keep the lower index.
        j = width - 1 - int(cost.masked_fill(gone, torch.inf).flip(0).argmin())
        steps[j], gone[j] = step, True
        s, h = shares[:, :step], heirs[:, :step]
        through_shares = torch.stack([s[:, :, j] * pivots[:, :step], h[:, :, j]], 1) @ s
        column = precision[:, j] - through_shares[:, 0]
        felt = sensitivity[:, j] - through_shares[:, 1] - (s[:, None, :, j] @ h)[:, 0]
        pivots[:, step] = column[:, j]
        share = shares[:, step] = column / column[:, j, None]
        heir = heirs[:, step] = felt - share * felt[:, j, None] / 2
        own_precision -= share * column
        own_sensitivity -= 2 * share * heir
    return steps
