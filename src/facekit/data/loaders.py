"""Loaders whose every batch follows from the seed and the epoch, so that a resumed run sees what it would have."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from facekit.core.errors import FacekitError


class Draws(DistributedSampler[Any]):
    """This process's share of a shuffled epoch, as (index, seed). Lightning sets the epoch."""

    def __init__(self, dataset: Any, seed: int, rank: int, ranks: int) -> None:
        super().__init__(dataset, ranks, rank, seed=seed, drop_last=True)
        self.size = len(dataset)
        # By epoch, how many draws a resumed run has had already.
        self.done: dict[int, int] = {}

    def __iter__(self) -> Iterator[tuple[int, int]]:
        random, done = np.random.default_rng([self.seed, self.epoch]), self.done.get(self.epoch, 0)
        # torch's own sampler makes a Python list, which takes gigabytes for a large set.
        order, base = random.permutation(self.size), int(random.integers(2**62))
        self.epoch += 1
        for index in map(int, order[self.rank : self.total_size : self.num_replicas][done:]):
            yield index, base + index


@dataclass(frozen=True)
class Loading:
    # For each process.
    batch_size: int
    workers: int = 0
    seed: int = 0

    def training(
        self, dataset: Any, epoch: int, rank: int, ranks: int, collate: Any = None, batches_done: int = 0
    ) -> DataLoader[Any]:
        draws = Draws(dataset, self.seed, rank, ranks)
        if len(draws) < 2:
            raise FacekitError(f"{len(dataset)} photos are too few for {ranks} processes")
        # Workers start reading before Lightning sets the epoch.
        draws.set_epoch(epoch)
        # A last batch of one would break BatchNorm.
        size = min(self.batch_size, len(draws))
        draws.done[epoch] = batches_done * size
        return DataLoader(
            dataset,
            size,
            sampler=draws,
            drop_last=True,
            collate_fn=collate,
            persistent_workers=self.workers > 0,
            **self._settings(),
        )

    def endless(self, dataset: Any, collate: Any = None) -> Iterator[Any]:
        """Shuffled batches without end, drawn from torch's own random stream."""

        def batches() -> Iterator[list[tuple[int, int]]]:
            while True:
                order = torch.randperm(len(dataset))
                for start in range(0, max(len(dataset) - self.batch_size, 0) + 1, self.batch_size):
                    yield [(x, int(torch.randint(2**62, ()))) for x in order[start : start + self.batch_size].tolist()]

        return iter(DataLoader(dataset, batch_sampler=batches(), collate_fn=collate, **self._settings()))

    def validation(self, dataset: Any, collate: Any = None) -> DataLoader[Any]:
        return DataLoader(dataset, self.batch_size, collate_fn=collate, **self._settings())

    def _settings(self) -> dict[str, Any]:
        return {
            "num_workers": self.workers,
            "pin_memory": torch.cuda.is_available(),
            # A loader would otherwise draw from torch's own stream, and shift it only in a run's first epoch.
            "generator": torch.Generator(),
            # Forked workers share the set's arrays; any other kind gets a copy.
            "multiprocessing_context": "fork" if self.workers and sys.platform == "linux" else None,
        }
