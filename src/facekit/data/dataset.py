import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from facekit.core.image import read_crop
from facekit.data.augmentation import augmentation


class CropDataset(Dataset[tuple[np.ndarray, int]]):
    """Aligned uint8 RGB crops, each with its label or, with no labels, its index."""

    def __init__(
        self,
        images: Sequence[Any],
        size: tuple[int, int],
        labels: Sequence[int] | None = None,
        augment: str = "none",
    ) -> None:
        self.images, self.size = images, size
        self.labels = range(len(images)) if labels is None else labels
        self.transform = augmentation(augment)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        crop = read_crop(self.images[index], self.size)
        if self.transform.transforms:
            # albumentations keeps a random state of its own, which every worker would replay in every epoch.
            seed = int(torch.randint(2**62, ()))
            self.transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
            crop = self.transform(image=crop)["image"]
        return np.array(crop), self.labels[index]

    def batch(self, indices: Sequence[int]) -> tuple[np.ndarray, list[int]]:
        crops, labels = zip(*(self[index] for index in indices), strict=True)
        return np.stack(crops), list(labels)

    def endless(self, batch_size: int) -> Iterator[np.ndarray]:
        while True:
            for indices in torch.randperm(len(self)).split(batch_size):
                if len(indices) == min(batch_size, len(self)):
                    yield self.batch(indices.tolist())[0]
