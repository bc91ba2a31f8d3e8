from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from facekit.core.errors import check_at_least, check_choice, check_share
from facekit.core.rounding import AS_ON_PAPER
from facekit.pruning.masks.base import MaskRule


def _keep(sizes: Tensor, rate: float) -> Tensor:
    """In each row, the largest floor((1 - rate) * candidates) of the candidates: the values above 0."""
    # On the CPU, since not every device has float64.
    counts = ((1 - rate) * (sizes > 0).sum(1, keepdim=True).cpu().double() + AS_ON_PAPER).long().to(sizes.device)
    order = sizes.argsort(dim=1, descending=True, stable=True)
    leading = torch.arange(sizes.shape[1], device=sizes.device) < counts
    return torch.zeros_like(leading).scatter_(1, order, leading)


def _keep_along(sizes: Tensor, axes: tuple[int, ...], rate: float) -> Tensor:
    """`_keep` within each slice that `axes` index."""
    front = tuple(range(len(axes)))
    moved = sizes.movedim(axes, front)
    rows = moved.reshape(moved.shape[: len(axes)].numel(), -1)
    return _keep(rows, rate).view(moved.shape).movedim(front, axes)


@dataclass
class DynamicMask(MaskRule):
    """Splits weights into sets by value, and in each merges a channel, a spatial and a whole-set mask.

    Args:
        r_channel: The share of the weights that the channel mask drops within each channel.
        r_spatial: The share that the spatial mask drops at each position of the kernel.
        r_set: The share that the third mask drops over a whole set.
        threshold: Weights of at most this size always go.
        merge: Whether a weight stays if `all` three masks keep it, or if `any` does.
        channels: Whether the channel mask runs over `output` or `input` channels.
        boundaries: Where one set ends and the next begins. A weight on a boundary belongs to the set below.

    Example:
        MaskCallback(Masking(DynamicMask(r_set=0.6)), backbone="net")
    """

    r_channel: float = 0.075
    r_spatial: float = 0.075
    r_set: float = 0.1
    threshold: float = 0.0
    merge: str = "all"
    channels: str = "output"
    boundaries: Sequence[float] = (0.0,)

    def __post_init__(self) -> None:
        for name in ("r_channel", "r_spatial", "r_set"):
            check_share(name, getattr(self, name))
        check_at_least("threshold", self.threshold, 0.0)
        check_choice("merge", self.merge, ("all", "any"))
        check_choice("channels", self.channels, ("output", "input"))

    def mask(self, weight: Tensor) -> Tensor:
        weight = weight.contiguous()
        sets = torch.bucketize(weight, weight.new_tensor(sorted(self.boundaries)))
        merge = torch.logical_and if self.merge == "all" else torch.logical_or
        mask = torch.zeros_like(weight, dtype=torch.bool)
        for index in range(len(self.boundaries) + 1):
            sizes = weight.abs() * ((sets == index) & (weight.abs() > self.threshold))
            channel = _keep_along(sizes, (0 if self.channels == "output" else 1,), self.r_channel)
            spatial = _keep_along(sizes, (2, 3), self.r_spatial)
            mask |= merge(merge(channel, spatial), _keep_along(sizes, (), self.r_set))
        return mask
