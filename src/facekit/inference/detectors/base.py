import copy
from abc import ABC, abstractmethod
from typing import Self

import cv2
import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.image import LazyPhoto
from facekit.runtime.engine import Compute, Engine
from facekit.runtime.model_file import ModelFile

# A detection is a row of x1, y1, x2, y2, score and five x, y.
SCORE = 4
XS, YS = [0, 2, 5, 7, 9, 11, 13], [1, 3, 6, 8, 10, 12, 14]
NO_ROWS = np.zeros((0, 15), np.float32)


class Detector(ABC):
    default_score: float
    # The family's networks, by name.
    engines: dict[str, Engine]

    def __init__(self, model: ModelFile, compute: Compute, min_score: float | None, quick: bool) -> None:
        self.model, self.quick = model, quick
        self.default_score = model.card.min_score or self.default_score
        self.min_score = self.default_score if min_score is None else min_score
        if not 0 < self.min_score <= 1:
            raise FacekitError(f"the least score is {min_score}; it must be above 0 and at most 1")

    def for_workers(self) -> Self:
        twin = copy.copy(self)
        twin.engines = {name: engine.for_workers() for name, engine in self.engines.items()}
        return twin

    def detect(self, photo: LazyPhoto) -> list[Face]:
        """The faces in a photo, largest first."""
        return sorted(map(Face.from_row, self.rows(photo)), key=lambda face: -face.size)

    @abstractmethod
    def rows(self, photo: LazyPhoto) -> np.ndarray: ...


def suppress(rows: np.ndarray, overlap: float, priority: np.ndarray | None = None) -> np.ndarray:
    """Non-maximum suppression, by score unless another priority is given."""
    if len(rows) < 2:
        return rows
    boxes = rows[:, :4].astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return rows[cv2.dnn.NMSBoxes(boxes, rows[:, SCORE] if priority is None else priority, 0.0, overlap)]  # type: ignore[arg-type]


def sizes(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.abs((rows[:, 2] - rows[:, 0]) * (rows[:, 3] - rows[:, 1])))
