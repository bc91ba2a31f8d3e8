from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from facekit.core.errors import FacekitError
from facekit.core.image import LazyPhoto, crop_of
from facekit.data.augmentation import augmentation, seeded
from facekit.data.image_table import ImageTable
from facekit.data.photo_set import report_left_out

# So many unreadable photos in a row mean a lost disk, not a few bad files.
MAX_UNREADABLE = 100


class CropDataset(Dataset[tuple[np.ndarray, int]]):
    """Aligned uint8 RGB crops, each with its label or, with no labels, its index."""

    def __init__(
        self,
        images: Sequence[Any],
        size: tuple[int, int],
        labels: np.ndarray | None = None,
        augment: str = "none",
    ) -> None:
        self.images, self.size, self.labels = images, size, labels
        self.transform = augmentation(augment)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, draw: int | tuple[int, int]) -> tuple[np.ndarray, int]:
        """An index, alone or with the seed of its augmentation."""
        index, seed = draw if isinstance(draw, tuple) else (draw, None)
        index, crop = self._read(index)
        if self.transform.transforms:
            crop = seeded(self.transform, int(torch.randint(2**62, ())) if seed is None else seed)(image=crop)["image"]
        return np.array(crop), index if self.labels is None else int(self.labels[index])

    def _read(self, index: int) -> tuple[int, np.ndarray]:
        if not isinstance(self.images, ImageTable):
            return index, crop_of(LazyPhoto(self.images[index]), self.size)
        # A large set is not checked beforehand, so the next photo stands in for a bad one.
        for index in (x % len(self) for x in range(index, index + MAX_UNREADABLE)):  # noqa: B020
            try:
                return index, crop_of(LazyPhoto(self.images[index], self.images.name(index)), self.size)
            except FacekitError as error:
                report_left_out([str(error)])
        raise FacekitError(f"{self.images.name(index)}: is the last of {MAX_UNREADABLE} unreadable photos in a row")

    def batch(self, indices: Sequence[int]) -> tuple[np.ndarray, list[int]]:
        crops, labels = zip(*(self[index] for index in indices), strict=True)
        return np.stack(crops), list(labels)
