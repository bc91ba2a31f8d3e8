"""The search that one-pass detectors share: look coarsely first, and finely only where something small showed."""

from abc import abstractmethod
from collections.abc import Iterator

import cv2
import numpy as np

from facekit.core.image import Photo, resize
from facekit.inference.detectors.base import NO_ROWS, SCORE, XS, YS, Detector, sizes, suppress
from facekit.inference.engine import Compute, Engine
from facekit.inference.model_file import ModelFile

Region = tuple[float, float, float, float]

STRIDES = (8, 16, 32)
CELL = 32
FIRST_SIDE = 640
# However large the photo, the first look shows a 64-pixel face at the 10 pixels that a detector needs.
LEAST_SCALE = 0.16
# Sizes in pixels as the detector sees them: above LARGE it loses faces; below SMALL it is unsure of them.
LARGE, SMALL = 256, 16
CLOSE_UP_SIDE, CLOSE_UP_BORDER = 96, 16
# Pixels of context on each side of a small candidate, at the finer scale.
CONTEXT = 32


class SingleShot(Detector):
    overlap: float
    # The score from which a small candidate earns a closer look.
    hint_score: float

    def __init__(self, model: ModelFile, compute: Compute, min_score: float | None, quick: bool) -> None:
        super().__init__(model, compute, min_score, quick)
        self.engine = Engine(model, compute)

    @abstractmethod
    def decode(self, outputs: list[np.ndarray], width: int, least: float) -> np.ndarray:
        """The rows that score at least `least`, for an input of this width."""

    def rows(self, photo: Photo) -> np.ndarray:
        whole = (0, 0, photo.width, photo.height)
        scale = min(1, max(FIRST_SIDE / max(whole), 0 if self.quick else LEAST_SCALE))
        # Decoding once, at the size that alignment is likely to need, beats decoding twice.
        photo.pixels(2 * scale)
        least = self.min_score if self.quick or scale == 1 else min(self.hint_score, self.min_score)
        found = self._look(photo, whole, scale, least)
        sure = found[found[:, SCORE] >= self.min_score]
        looks = [sure]
        short_side = min(photo.width, photo.height)
        if (short_side * scale > LARGE and not self.quick) or (not len(sure) and short_side >= SMALL):
            looks.append(self._close_ups(photo, scale if len(sure) else None))
        if not self.quick:
            looks += self._finer(photo, found, scale)
        if len(looks) == 1:
            return sure
        # Where looks overlap, the later one saw the face at the better size.
        priority = np.concatenate([rows[:, SCORE] + order for order, rows in enumerate(looks)])
        return suppress(np.concatenate(looks), self.overlap, priority)

    def _close_ups(self, photo: Photo, first_scale: float | None) -> np.ndarray:
        """Faces too large for the first look, or with no surroundings."""
        scale = min(
            CLOSE_UP_SIDE / min(photo.width, photo.height), FIRST_SIDE / max(photo.width, photo.height)
        )
        rows = self._look(photo, (0, 0, photo.width, photo.height), scale, self.min_score, CLOSE_UP_BORDER)
        if first_scale is not None:
            rows = rows[sizes(rows) * first_scale > LARGE]
        if not len(rows):
            return rows
        # Landmarks from so few pixels are rough: look at each face again at a size that suits it.
        looks = []
        for row, size in zip(rows, sizes(rows), strict=True):
            region = _clip(row[:4] + size / 2 * np.array([-1, -1, 1, 1]), photo)
            again = self._look(photo, region, CLOSE_UP_SIDE / size, self.min_score, CLOSE_UP_BORDER)
            again = again[np.abs(again[:, :4] - row[:4]).max(1, initial=0) < size / 3]
            looks.append(again[:1] if len(again) else row[None])
        return np.concatenate(looks)

    def _finer(self, photo: Photo, found: np.ndarray, scale: float) -> Iterator[np.ndarray]:
        while scale < 1 and len(hints := found[sizes(found) * scale < SMALL]):
            largest, scale = 2 * SMALL / scale, min(1, 2 * scale)
            looks = [NO_ROWS]
            for region in _regions(hints, photo, scale):
                rows = self._look(photo, region, scale, min(self.hint_score, self.min_score))
                looks.append(rows[(sizes(rows) < largest) & _uncut(rows, region, photo)])
            found = np.concatenate(looks)
            yield found[found[:, SCORE] >= self.min_score]

    def _look(self, photo: Photo, region: Region, scale: float, least: float, border: int = 0) -> np.ndarray:
        """Run the model on part of a photo. The rows are in the photo's coordinates."""
        pixels, decoded = photo.pixels(scale)
        left, top, right, bottom = (round(edge * decoded) for edge in region)
        part = pixels[top:bottom, left:right]
        if not part.size:
            return NO_ROWS
        height, width = (max(1, round(side * scale / decoded)) for side in part.shape[:2])
        below, beside = (border + -(side + 2 * border) % CELL for side in (height, width))
        canvas = cv2.copyMakeBorder(
            resize(part, width, height), border, below, border, beside, cv2.BORDER_CONSTANT
        )
        rows = suppress(self.decode(self.engine.run(canvas[None]), canvas.shape[1], least), self.overlap)
        if border or left or top or part.shape[:2] != (height, width) or decoded != 1:
            rows[:, XS] = ((rows[:, XS] - border) * part.shape[1] / width + left) / decoded
            rows[:, YS] = ((rows[:, YS] - border) * part.shape[0] / height + top) / decoded
        return rows


def cells(indices: np.ndarray, columns: int) -> np.ndarray:
    """The x, y of cells numbered row by row."""
    return np.stack(np.divmod(indices, columns)[::-1], axis=1).astype(np.float32)


def _clip(box: np.ndarray, photo: Photo) -> Region:
    left, top, right, bottom = box.clip(0, [photo.width, photo.height] * 2).tolist()
    return left, top, right, bottom


def _uncut(rows: np.ndarray, region: Region, photo: Photo) -> np.ndarray:
    """Which rows stay clear of the region's edges, where those are not the photo's."""
    inwards = (rows[:, :4] - region) * [1, 1, -1, -1]
    return ((inwards > 0) | (np.array(region) == [0, 0, photo.width, photo.height])).all(1)


def _regions(hints: np.ndarray, photo: Photo, scale: float) -> list[Region]:
    """Rectangles of whole cells around each cluster of candidates."""
    grid = np.zeros((int(photo.height * scale / CELL) + 1, int(photo.width * scale / CELL) + 1), np.uint8)
    spans = (hints[:, :4] * scale + [-CONTEXT, -CONTEXT, CONTEXT + CELL, CONTEXT + CELL]) // CELL
    boxes = spans.clip(0).astype(int)
    # The bounding rectangles of clusters can overlap in turn; merge until none do.
    while True:
        for left, top, right, bottom in boxes:
            grid[top:bottom, left:right] = 1
        merged = cv2.connectedComponentsWithStats(grid, connectivity=4)[2][1:, :4]
        merged[:, 2:] += merged[:, :2]
        if len(merged) == len(boxes):
            return [_clip(box * CELL / scale, photo) for box in merged]
        boxes = merged
