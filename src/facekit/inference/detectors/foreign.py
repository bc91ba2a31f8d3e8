"""A user's own detector, in the place of one of ours."""

from typing import Protocol, runtime_checkable

import numpy as np

from facekit.core.face import Face
from facekit.core.image import LazyPhoto
from facekit.inference.detectors.base import Detector


@runtime_checkable
class FaceFinder(Protocol):
    def detect(self, pixels: np.ndarray, /) -> list[Face]:
        """The faces in a uint8 RGB array. Several threads may call it at once."""


class Foreign(Detector):
    def __init__(self, finder: FaceFinder) -> None:
        self.finder, self.engines = finder, {}

    def rows(self, photo: LazyPhoto) -> np.ndarray:
        faces = self.finder.detect(photo.pixels()[0])
        return np.array([[*x.box, x.score, *np.ravel(x.landmarks)] for x in faces]).reshape(-1, 15)
