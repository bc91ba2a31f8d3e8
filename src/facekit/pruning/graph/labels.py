"""Numbers for channels, and which of them must share a fate.

A value's labels are a tensor that broadcasts to its shape, and say which channel each of its numbers belongs to. They
have length 1 on every axis along which they do not change.
"""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor


def compact(labels: Tensor) -> Tensor:
    for axis in range(labels.ndim):
        first = labels.narrow(axis, 0, min(1, labels.shape[axis]))
        labels = first if (labels == first).all() else labels
    return labels.clone()


def axes_of(labels: Tensor) -> list[int]:
    """Those along which they change, counted from the end as broadcasting does."""
    return [axis for axis in range(-labels.ndim, 0) if labels.shape[axis] > 1]


def along(numbers: Tensor, axis: int, rank: int) -> Tensor:
    return numbers.reshape([-1 if other == axis % rank else 1 for other in range(rank)])


class Ledger:
    """Channels that are tied, directly or through others, make a unit: they go together or not at all."""

    def __init__(self) -> None:
        self._count = 0
        self._ties = [torch.zeros(2, 0, dtype=torch.int64)]
        # Channels with the operator that keeps them from going, and with the one that mixes them.
        self.held: list[tuple[Tensor, str]] = []
        self.mixed: list[tuple[Tensor, str]] = []

    def new(self, count: int) -> Tensor:
        self._count += count
        return torch.arange(self._count - count, self._count)

    def tie(self, first: Tensor, *others: Tensor) -> Tensor:
        """Tie the channels that meet when the labels are broadcast. Returns labels that stand for them all."""
        for other in others:
            self._ties.append(torch.stack(torch.broadcast_tensors(first, other)).reshape(2, -1))
        return first

    def mix(self, labels: Tensor, axes: Iterable[int], operator: str) -> Tensor:
        """Tie the channels along these axes."""
        for axis in axes:
            self.mixed.append((labels, operator))
            labels = self.tie(labels.narrow(axis, 0, 1), labels)
        return labels

    def hold(self, labels: Tensor, operator: str) -> None:
        self.held.append((labels, operator))

    def units(self) -> Tensor:
        """The unit of each channel."""
        pairs = torch.cat(self._ties, 1).numpy()
        graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (self._count, self._count))
        return torch.from_numpy(connected_components(graph, directed=False)[1]).long()
