from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from facekit.pruning.criteria.base import RateCriterion, Scores
from facekit.pruning.graph.features import activated_outputs
from facekit.pruning.graph.surgery import ChannelGroup
from facekit.pruning.subject import Subject


def singular_value_sums(mean_maps: Tensor) -> Tensor:
    """From [channel, height, width] to a score for each channel."""
    return torch.linalg.svdvals(mean_maps.double()).sum(1)


@dataclass
class FeatureSvd(RateCriterion):
    """Scores a channel by the singular values of its mean feature map, layer by layer from the input."""

    sequential: ClassVar[bool] = True
    # If set, channels that score below it go, and the rate is not used.
    threshold: float | None = None

    def scores(self, subject: Subject, groups: list[ChannelGroup]) -> Scores:
        members = {group: subject.filters(group) for group in groups}
        names = [member.layer for group in groups for member in members[group]]
        sums: dict[str, Tensor] = {}
        for maps in activated_outputs(subject.model, names, subject.probe):
            sums = {name: sums.get(name, 0) + maps[name].sum(0).double() for name in names}
        samples = sum(len(images) for images, _ in subject.probe.batches)

        def score(name: str) -> Tensor:
            mean = sums[name] / samples
            # A linear layer has its channels last, and tokens or nothing in place of a map.
            linear = isinstance(subject.model.get_submodule(name), nn.Linear)
            return singular_value_sums(mean.reshape(-1, mean.shape[-1]).T[..., None] if linear else mean)

        return {group: torch.stack([score(x.layer)[x.index].sum(1) for x in members[group]]).sum(0) for group in groups}

    def own_width(self, subject: Subject, group: ChannelGroup, scores: Tensor) -> int:
        if self.threshold is None:
            return super().own_width(subject, group, scores)
        return int((scores >= self.threshold).sum())
