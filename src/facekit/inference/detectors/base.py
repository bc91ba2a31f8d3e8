import importlib
from abc import ABC, abstractmethod

import cv2
import numpy as np

from facekit.core.card import DETECTION
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.image import LazyPhoto
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile, ModelSource

# A card names a family, never a class: a model file must not choose code.
FAMILIES = {"yunet": "YuNet", "scrfd": "Scrfd", "mtcnn": "Mtcnn"}
# A detection is a row of x1, y1, x2, y2, score and five x, y.
SCORE = 4
XS, YS = [0, 2, 5, 7, 9, 11, 13], [1, 3, 6, 8, 10, 12, 14]
NO_ROWS = np.zeros((0, 15), np.float32)


class Detector(ABC):
    default_score: float

    def __init__(self, model: ModelFile, compute: Compute, min_score: float | None, quick: bool) -> None:
        self.model, self.quick = model, quick
        self.default_score = model.card.min_score or self.default_score
        self.min_score = self.default_score if min_score is None else min_score
        if not 0 < self.min_score <= 1:
            raise FacekitError(f"the least score is {min_score}; it must be above 0 and at most 1")

    def detect(self, photo: LazyPhoto) -> list[Face]:
        """The faces in a photo, largest first."""
        return sorted(map(Face.from_row, self.rows(photo)), key=lambda face: -face.size)

    @abstractmethod
    def rows(self, photo: LazyPhoto) -> np.ndarray: ...


def open_detector(
    source: ModelSource | None, compute: Compute, min_score: float | None = None, quick: bool = False
) -> Detector:
    model = ModelFile.open(source, DETECTION)
    family = model.card.family
    if not isinstance(family, str) or family not in FAMILIES:
        raise FacekitError(f"{model.source}: unknown detector family {family!r}")
    module = importlib.import_module(f"facekit.inference.detectors.{family}")
    return getattr(module, FAMILIES[family])(model, compute, min_score, quick)


def suppress(rows: np.ndarray, overlap: float, priority: np.ndarray | None = None) -> np.ndarray:
    """Non-maximum suppression, by score unless another priority is given."""
    if len(rows) < 2:
        return rows
    boxes = rows[:, :4].astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return rows[cv2.dnn.NMSBoxes(boxes, rows[:, SCORE] if priority is None else priority, 0.0, overlap)]  # type: ignore[arg-type]


def sizes(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.abs((rows[:, 2] - rows[:, 0]) * (rows[:, 3] - rows[:, 1])))
