"""Before channels are cut, handing their work to the channels that predict them."""

from collections.abc import Mapping

import torch
from torch import nn

from facekit.pruning.allocation.damage import Moments
from facekit.pruning.graph.layers import add_bias, is_masked, weighted
from facekit.pruning.graph.surgery import ChannelGroup, Kept


@torch.no_grad()
def merge_into_kept(model: nn.Module, kept: Kept, moments: Mapping[ChannelGroup, Moments]) -> None:
    """Each consumer reads a linear prediction of the channels that will go, made from those that stay.

    One prediction serves every position of a kernel or of a flattened map. A refit has to learn each position by
    itself, for which a few hundred pictures are far too few where a layer has thousands of inputs.
    """
    for group, channels in kept.items():
        going = torch.ones(group.width, dtype=torch.bool).index_fill_(0, channels, False)
        statistics = zip(group.consumers, moments[group].mean, moments[group].covariance, strict=True)
        for member, mean, covariance in statistics if going.any() else ():
            layer = weighted(model, member.layer)
            if is_masked(layer):
                continue
            prediction = torch.linalg.solve(covariance[channels][:, channels], covariance[channels][:, going])
            offset = mean[going] - mean[channels] @ prediction
            # [output, channel, position, ...]
            lost = layer.weight[:, member.index[going]]
            layer.weight[:, member.index[channels]] += torch.einsum("kg,og...->ok...", prediction.to(lost), lost)
            add_bias(layer, torch.einsum("g,og...->o", offset.to(lost), lost))
