"""The search that one-pass detectors share: look coarsely first, and finely only where something small showed.

A *look* runs the model on a region of the photo at a *scale*, the pixels that it sees for each pixel of the photo. A
face of size s then appears at s * scale, and the model is reliable between SMALL and LARGE.

1. The first look takes the whole photo, with its long side at about USUAL_SIDE.
2. A face that would appear above LARGE is lost there, so a photo with room for one also gets a much smaller look.
3. A candidate that appeared below SMALL gets its surroundings looked at again at twice the scale, and so on up to
   full size. The cost thus follows the number of small faces, and not the photo's area.

A point p of a look lies at ((p - border) * part size / resized size + corner) / decoded in the photo, where `decoded`
is the scale at which the file was decoded, and the part and its corner are in those pixels.
"""

from abc import abstractmethod
from collections.abc import Iterator

import cv2
import numpy as np

from facekit.core.image import LazyPhoto, resize
from facekit.inference.detectors.base import NO_ROWS, SCORE, XS, YS, sizes, suppress
from facekit.inference.detectors.upright import UprightDetector
from facekit.runtime.engine import Compute, Engine
from facekit.runtime.model_file import ModelFile

Region = tuple[float, float, float, float]

STRIDES = (8, 16, 32)
CELL = 32
USUAL_SIDE, LEAST_SIDE = 640, 128
# However large the photo, the first look shows a 64-pixel face at the 10 pixels that a detector needs.
LEAST_SCALE = 0.16
# Sizes in pixels as the detector sees them: above LARGE it loses faces; below SMALL it is unsure of them.
LARGE, SMALL = 256, 24
CLOSE_UP_SIDE, CLOSE_UP_BORDER = 96, 16
# Pixels of context on each side of a small candidate, at the finer scale.
CONTEXT = 32


class SingleShot(UprightDetector):
    # The score from which a small candidate earns a closer look.
    hint_score: float

    def __init__(self, model: ModelFile, compute: Compute, min_score: float | None, quick: bool) -> None:
        super().__init__(model, compute, min_score, quick)
        self.engines = {"whole": Engine(model, compute)}
        self._least_hint = min(self.hint_score, self.min_score)

    @property
    def engine(self) -> Engine:
        return self.engines["whole"]

    @abstractmethod
    def decode(self, outputs: list[np.ndarray], width: int, least: float) -> np.ndarray:
        """The rows that score at least `least`, for an input of this width."""

    def rows(self, photo: LazyPhoto) -> np.ndarray:
        return self.survey(photo)[0]

    def survey(self, photo: LazyPhoto) -> tuple[np.ndarray, np.ndarray]:
        whole = (0, 0, photo.width, photo.height)
        usual = min(1, max(USUAL_SIDE / max(whole), 0 if self.quick else LEAST_SCALE))
        # The default starts at the usual scale and may go down to single pixels. A quick search ends there.
        scale, finest = (max(usual / 2, min(1, LEAST_SIDE / max(whole))), usual) if self.quick else (usual, 1)
        # Decoding once, at the size that alignment is likely to need, beats decoding twice.
        photo.pixels(2 * usual)
        found = self._look(photo, whole, scale, self._least_hint)
        sure = found[found[:, SCORE] >= self.min_score]
        looks = [sure]
        short_side = min(photo.width, photo.height)
        if short_side * scale > LARGE or (not len(sure) and short_side >= SMALL):
            looks.append(self._close_ups(photo, LARGE / scale if len(sure) else 0))
        looks += self._finer(photo, found, scale, finest)
        candidates = found[found[:, SCORE] < self.min_score]
        if len(looks) == 1:
            return sure, candidates
        # Where looks overlap, the later one saw the face at the better size.
        rows = np.concatenate(looks)
        order = np.repeat(np.arange(len(looks)), [len(look) for look in looks])
        return suppress(rows, self.overlap, rows[:, SCORE] + order), candidates

    def glance(self, pixels: np.ndarray) -> np.ndarray:
        photo = LazyPhoto(pixels)
        return self._look(photo, (0, 0, photo.width, photo.height), 1, self.hint_score)

    def examine(self, patches: list[np.ndarray], face_size: int) -> list[np.ndarray]:
        # One above the other, since a call costs as much as a small patch does.
        side = len(patches[0])
        rows = self.decode(self.engine.run(np.concatenate(patches)[None]), side, self.hint_score)
        if len(patches) == 1:
            return [rows]
        places = (rows[:, 1] + rows[:, 3]) // (2 * side)
        rows[:, YS] -= side * places[:, None]
        return [rows[places == place] for place in range(len(patches))]

    def _close_ups(self, photo: LazyPhoto, smallest: float) -> np.ndarray:
        """Faces too large for the first look, or with no surroundings."""
        scale = min(CLOSE_UP_SIDE / min(photo.width, photo.height), USUAL_SIDE / max(photo.width, photo.height))
        rows = self._look(photo, (0, 0, photo.width, photo.height), scale, self.min_score, CLOSE_UP_BORDER)
        return rows[sizes(rows) > smallest]

    def _finer(self, photo: LazyPhoto, found: np.ndarray, scale: float, finest: float) -> Iterator[np.ndarray]:
        while scale < finest and len(hints := found[sizes(found) * scale < SMALL]):
            largest, scale = 2 * SMALL / scale, min(finest, 2 * scale)
            looks = [NO_ROWS]
            for region in _regions(hints, photo, scale):
                rows = self._look(photo, region, scale, self._least_hint)
                looks.append(rows[(sizes(rows) < largest) & _uncut(rows, region, photo)])
            found = np.concatenate(looks)
            yield found[found[:, SCORE] >= self.min_score]

    def _look(self, photo: LazyPhoto, region: Region, scale: float, least: float, border: int = 0) -> np.ndarray:
        """Run the model on part of a photo. The rows are in the photo's coordinates."""
        pixels, decoded = photo.pixels(scale)
        left, top, right, bottom = (round(edge * decoded) for edge in region)
        part = pixels[top:bottom, left:right]
        if not part.size:
            return NO_ROWS
        height, width = (max(1, round(side * scale / decoded)) for side in part.shape[:2])
        below, beside = (border + -(side + 2 * border) % CELL for side in (height, width))
        canvas = cv2.copyMakeBorder(resize(part, width, height), border, below, border, beside, cv2.BORDER_CONSTANT)
        rows = suppress(self.decode(self.engine.run(canvas[None]), canvas.shape[1], least), self.overlap)
        if border or left or top or part.shape[:2] != (height, width) or decoded != 1:
            rows[:, XS] = ((rows[:, XS] - border) * part.shape[1] / width + left) / decoded
            rows[:, YS] = ((rows[:, YS] - border) * part.shape[0] / height + top) / decoded
        return rows


def cells(indices: np.ndarray, columns: int) -> np.ndarray:
    """The x, y of cells numbered row by row."""
    return np.array(np.divmod(indices, columns)[::-1], np.float32).T


def _clip(box: np.ndarray, photo: LazyPhoto) -> Region:
    left, top, right, bottom = box.clip(0, [photo.width, photo.height] * 2).tolist()
    return left, top, right, bottom


def _uncut(rows: np.ndarray, region: Region, photo: LazyPhoto) -> np.ndarray:
    """Which rows stay clear of the region's edges, where those are not the photo's."""
    inwards = (rows[:, :4] - region) * [1, 1, -1, -1]
    return ((inwards > 0) | (np.array(region) == [0, 0, photo.width, photo.height])).all(1)


def _regions(hints: np.ndarray, photo: LazyPhoto, scale: float) -> list[Region]:
    """Rectangles of whole cells around each cluster of candidates."""
    grid = np.zeros((int(photo.height * scale / CELL) + 1, int(photo.width * scale / CELL) + 1), np.uint8)
    spans = (hints[:, :4] * scale + [-CONTEXT, -CONTEXT, CONTEXT + CELL, CONTEXT + CELL]) // CELL
    boxes = spans.clip(0).astype(int)
    # The bounding rectangles of clusters can overlap in turn; merge until none do.
    while True:
        for left, top, right, bottom in boxes:
            grid[top:bottom, left:right] = 1
        merged = cv2.connectedComponentsWithStats(grid, connectivity=4)[2][1:, :4].astype(int)
        merged[:, 2:] += merged[:, :2]
        if len(merged) == len(boxes):
            return [_clip(box * CELL / scale, photo) for box in merged]
        boxes = merged
