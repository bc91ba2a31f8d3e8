"""Square windows of scenes, at the scales at which a detector meets faces."""

from collections.abc import Sequence

import albumentations as A
import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from facekit.core.image import LazyPhoto
from facekit.core.scenes import Scene, sides
from facekit.data.augmentation import seeded

# A face is a row of x1, y1, x2, y2, whether it counts, and five x, y: a detection's layout.
COUNTS = 4
SMALLEST, LARGEST_SHARE, MAX_ZOOM = 11, 0.8, 3
LEAST_SIDE, LEAST_VISIBLE = 5, 0.6
# In a mirror the left eye is on the right.
MIRRORED = [1, 0, 2, 4, 3]
# The share of windows that are not placed on a face.
ANYWHERE = 0.1


def _augmentation(mirror: bool) -> A.Compose:
    return A.Compose(
        [
            A.HorizontalFlip(p=float(mirror)),
            A.Affine(rotate=(-20, 20), rotate_method="ellipse", p=0.15),
            A.RandomBrightnessContrast(0.2, 0.3, p=0.6),
            A.RGBShift(p=0.3),
            A.ToGray(p=0.05),
        ],
        A.BboxParams("pascal_voc", label_fields=["faces"]),
        A.KeypointParams("xy", remove_invisible=False),
    )


class SceneCrops(Dataset[tuple[np.ndarray, np.ndarray]]):
    """uint8 RGB windows with their faces. Without a seed, an index always gives the same window."""

    def __init__(self, scenes: Sequence[Scene], side: int, augment: bool = True, repeats: int = 1) -> None:
        self.scenes, self.side, self.repeats = scenes, side, repeats
        self.augmentations = [_augmentation(False), _augmentation(True)] if augment else []

    def __len__(self) -> int:
        return len(self.scenes) * self.repeats

    def __getitem__(self, draw: int | tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        index, seed = draw if isinstance(draw, tuple) else (draw, draw)
        random = np.random.default_rng(seed)
        pixels, faces = self._window(self.scenes[index % len(self.scenes)], random)
        if not self.augmentations:
            return pixels, faces
        mirror = int(random.integers(2))
        points: np.ndarray = faces[:, COUNTS + 1 :].reshape(-1, 2)
        result = seeded(self.augmentations[mirror], int(random.integers(2**62)))(
            image=pixels, bboxes=faces[:, :4], faces=np.arange(len(faces)), keypoints=np.nan_to_num(points)
        )
        points = np.where(np.isnan(points), np.nan, np.reshape(result["keypoints"], (-1, 2))).reshape(-1, 5, 2)
        faces[:, COUNTS + 1 :] = (points[:, MIRRORED] if mirror else points).reshape(-1, 10)
        faces = faces[np.asarray(result["faces"], int)]
        faces[:, :4] = np.reshape(result["bboxes"], (-1, 4))
        return np.ascontiguousarray(result["image"]), faces

    def _window(self, scene: Scene, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        photo, side = LazyPhoto(scene.path), self.side
        extent = np.array([photo.width, photo.height])
        if scene.counts.any() and random.random() > ANYWHERE:
            # Around one face, shown at any size from the smallest that a detector finds to most of the window.
            # Large faces are preferred, since a window on a small one holds many more.
            areas = (sides(scene.boxes).prod(1) * scene.counts).astype(np.float64)
            face = random.choice(len(areas), p=areas / areas.sum())
            box, size = scene.boxes[face], np.sqrt(areas[face])
            largest = max(min(LARGEST_SHARE * side * size / sides(box).max(), MAX_ZOOM * size), SMALLEST)
            scale = min(SMALLEST * (largest / SMALLEST) ** random.random() ** 0.6 / size, MAX_ZOOM)
            scale = max(scale, min(largest / size, 0.5 * side / extent.max()))
            corner = box[:2] * scale - random.random(2) * (side - sides(box) * scale)
        else:
            scale = min(side / extent.max() * np.exp(random.uniform(-0.3, 1.4)), MAX_ZOOM)
            corner = random.random(2) * extent * scale - side / 2
        corner = corner.clip(0, np.maximum(extent * scale - 0.9 * side, 0))
        pixels, decoded = photo.pixels(scale)
        # Sampling skips pixels below half size.
        while scale < decoded / 2 and min(pixels.shape[:2]) > 1:
            pixels, decoded = cv2.resize(pixels, None, fx=0.5, fy=0.5), decoded / 2
        zoom = scale / decoded
        shift = (zoom - 1) / 2 - corner
        window = cv2.warpAffine(pixels, np.array([[zoom, 0, shift[0]], [0, zoom, shift[1]]]), (side, side))
        whole = scene.boxes * scale - np.tile(corner, 2)
        boxes = whole.clip(0, side)
        visible = sides(boxes).prod(1) >= LEAST_VISIBLE * sides(whole).prod(1)
        counts = scene.counts & visible & (sides(boxes).min(1) >= LEAST_SIDE)
        faces = np.c_[boxes, counts, scene.landmarks * scale - np.tile(corner, 5)]
        return window, faces[sides(boxes).min(1) >= 1].astype(np.float32)


def collate(samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[Tensor, Tensor]:
    """Rows of zeros even out the numbers of faces."""
    windows, faces = zip(*samples, strict=True)
    return torch.from_numpy(np.stack(windows)), pad_sequence(list(map(torch.from_numpy, faces)), batch_first=True)
