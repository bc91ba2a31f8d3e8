"""Drawing the few turned faces of a photo set more often, since pruning hurts them most."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from facekit.data.dataset import CropDataset
from facekit.evaluation.pose import asymmetry

# About one in ten photos of celebrities is this far from symmetrical, and most of their profiles are.
CLEARLY_TURNED = 0.88
# Turned faces take up to this share of the draws, but none is drawn more than this many times as often as another.
SHARE, MOST_REPEATS = 1 / 3, 5


class TurnedCrops(CropDataset):
    """Some draws give a turned face in place of the one asked for. It finds those as it goes, so nothing waits."""

    def __init__(self, images: Sequence[Any], size: tuple[int, int], augment: str) -> None:
        super().__init__(images, size, augment=augment)
        self._turned: list[int] = []
        self._judged: set[int] = set()

    def __getitem__(self, draw: int | tuple[int, int]) -> tuple[np.ndarray, int]:
        if isinstance(draw, tuple) and self._turned:
            # A stream of its own, apart from the augmentation's.
            random = np.random.default_rng([draw[1], 1])
            if random.random() < min(SHARE, MOST_REPEATS * len(self._turned) / len(self._judged)):
                draw = self._turned[random.integers(len(self._turned))], draw[1]
        return super().__getitem__(draw)

    def _read(self, index: int) -> tuple[int, np.ndarray]:
        index, crop = super()._read(index)
        if index not in self._judged:
            self._judged.add(index)
            self._turned += [index] * (asymmetry(crop) >= CLEARLY_TURNED)
        return index, crop
