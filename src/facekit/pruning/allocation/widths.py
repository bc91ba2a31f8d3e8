"""Spreading a budget over the groups."""

from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor, nn

from facekit.pruning.graph.layers import Layer, weighted
from facekit.pruning.graph.surgery import ChannelGroup

Widths = dict[ChannelGroup, int]


class CostModel:
    """A layer costs `whole` times the shares of inputs and outputs left, plus `written` times that of outputs."""

    def __init__(
        self,
        model: nn.Module,
        layers: list[Layer],
        groups: list[ChannelGroup],
        whole: Mapping[str, float],
        written: Mapping[str, float],
        fixed: float,
    ) -> None:
        names = [layer.name for layer in layers]
        rows = {name: row for row, name in enumerate(names)}
        self.groups, self.fixed = groups, fixed
        self.whole = np.array([whole.get(name, 0) for name in names], dtype=float)
        self.written = np.array([written.get(name, 0) for name in names], dtype=float)
        # The share of each layer's outputs, and of its inputs, that one channel of each group makes up.
        self.shares = np.zeros((2, len(names), len(self.groups)))
        for column, group in enumerate(self.groups):
            for axis, members in enumerate((group.producers + group.followers, group.consumers)):
                for member in members:
                    if member.layer in rows:
                        size = weighted(model, member.layer).weight.shape[axis]
                        self.shares[axis, rows[member.layer], column] += member.index.shape[1] / size

    def _left(self, widths: Widths) -> np.ndarray:
        return 1 - self.shares @ np.array([group.width - widths[group] for group in self.groups])

    def total(self, widths: Widths) -> float:
        outputs, inputs = self._left(widths)
        return float((self.whole * inputs + self.written) @ outputs) + self.fixed

    def of_one_channel(self, widths: Widths) -> np.ndarray:
        outputs, inputs = self._left(widths)
        return (self.whole * inputs + self.written) @ self.shares[0] + (self.whole * outputs) @ self.shares[1]


def round_up(width: int, group: ChannelGroup, multiple: int) -> int:
    step = group.step(multiple)
    return min(group.width, -(-max(width, 1) // step) * step)


def shrinking_widths(cost: CostModel, curves: dict[ChannelGroup, Tensor] | None, multiple: int) -> Iterator[Widths]:
    """Ever smaller models, from the intact one on, one step of one group at a time.

    The step taken adds the least damage for each unit of cost saved. With no curves, all groups shrink alike.
    """
    widths = {group: group.width for group in cost.groups}
    steps = {group: group.step(multiple) for group in cost.groups}
    damage = {group: curve.numpy() for group, curve in (curves or {}).items()}
    while True:
        yield dict(widths)
        prices = {}
        for group, saving in zip(cost.groups, cost.of_one_channel(widths), strict=True):
            width = widths[group]
            if not len(lower := np.arange(steps[group], width, steps[group])) or saving <= 0:
                continue
            if curves is None:
                prices[group] = -lower[-1] / group.width
            else:
                # Looking past the next step keeps one bump from hiding cheap channels behind it.
                prices[group] = ((damage[group][lower] - damage[group][width]) / (width - lower)).min() / saving
        if not prices:
            return
        group = min(prices, key=prices.__getitem__)
        widths[group] = (widths[group] - 1) // steps[group] * steps[group]
