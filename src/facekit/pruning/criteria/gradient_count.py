from dataclasses import dataclass

import torch
from torch import Tensor

from facekit.core.errors import check_at_least, check_choice, check_share
from facekit.pruning.criteria.base import Criterion, Scores
from facekit.pruning.graph.layers import weighted
from facekit.pruning.graph.surgery import ChannelGroup
from facekit.pruning.subject import Subject


def important_weights(gradient: Tensor, steps: int, gamma: float) -> Tensor:
    """Which weights reach their filter's threshold, which rises until the count that reaches it levels off."""
    sizes = gradient.flatten(1).abs().double().cpu()
    largest, weights = sizes.amax(1, keepdim=True), sizes.shape[1]
    thresholds = torch.arange(1, steps + 1).double() / steps * largest
    counts = weights - torch.searchsorted(sizes.sort(1).values.contiguous(), thresholds)
    level = counts.diff(dim=1).abs() * steps < gamma * weights
    level[:, -1] = True
    final = thresholds.gather(1, level.int().argmax(1, keepdim=True) + 1)
    return ((sizes >= final) & (largest > 0)).view(gradient.shape)


@dataclass
class GradientCount(Criterion):
    """Counts each filter's weights with a large gradient. The counts set every layer's width by themselves."""

    coefficient: float = 0.5
    steps: int = 100
    gamma: float = 1.0
    # `zero` also sets the weights below the threshold to zero, and counts those left that are not zero.
    variant: str = "count"
    # `resize` gives a layer that shrinks fresh weights.
    action: str = "remove"

    def __post_init__(self) -> None:
        check_share("coefficient", self.coefficient)
        check_choice("variant", self.variant, ("count", "zero"))
        check_choice("action", self.action, ("remove", "resize"))
        check_at_least("steps", self.steps, 2)
        check_at_least("gamma", self.gamma, 0.0)

    def scores(self, subject: Subject, groups: list[ChannelGroup]) -> Scores:
        masks = self._counted(subject)
        counts = {name: mask.flatten(1).sum(1).double() for name, mask in masks.items()}
        shares = {name: count / count.max() if count.any() else count + 1 for name, count in counts.items()}
        # A channel stays if any target layer keeps it.
        return {
            group: torch.cat([shares[x.layer][x.index] for x in subject.filters(group)], 1).amax(1) for group in groups
        }

    def own_width(self, subject: Subject, group: ChannelGroup, scores: Tensor) -> int:
        return int((scores >= self.coefficient - 1e-12).sum())

    def weight_masks(self, subject: Subject) -> dict[str, Tensor]:
        return self._counted(subject) if self.variant == "zero" else {}

    def _counted(self, subject: Subject) -> dict[str, Tensor]:
        masks = {name: important_weights(x, self.steps, self.gamma) for name, x in subject.gradients.items()}
        if self.variant == "zero":
            return {name: mask & (weighted(subject.model, name).weight != 0).cpu() for name, mask in masks.items()}
        return masks

    @property
    def starts_afresh(self) -> bool:
        return self.action == "resize"
