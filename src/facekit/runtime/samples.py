"""Generated pictures on which to time a model and to compare two forms of it."""

import cv2
import numpy as np

from facekit.core.card import DETECTION, ModelCard

DETECTOR_SIZE = (480, 640)
# Centre x and y as shares of the picture, and size as a share of its short side: some for each of a detector's strides.
_FACES = [(0.3, 0.5, 0.69), (0.78, 0.27, 0.27), (0.7, 0.69, 0.125), (0.88, 0.67, 0.0625), (0.88, 0.85, 0.042)]
# Ellipses in units of the face's size: centre, half axes and colour. Each is also drawn mirrored.
_FEATURES = {
    "hair": (0, -0.1, 0.46, 0.55, (50, 35, 30)),
    "skin": (0, 0, 0.38, 0.5, (215, 165, 140)),
    "brow": (0.17, -0.19, 0.1, 0.02, (70, 50, 40)),
    "eye": (0.17, -0.1, 0.09, 0.05, (150, 110, 95)),
    "pupil": (0.17, -0.1, 0.04, 0.035, (30, 25, 25)),
    "nose": (0, 0.11, 0.075, 0.03, (150, 100, 85)),
    "mouth": (0, 0.27, 0.13, 0.035, (150, 70, 70)),
}


def sample_pixels(card: ModelCard, count: int = 1, size: tuple[int, int] | None = None) -> np.ndarray:
    """uint8 RGB of shape [count, height, width, 3], the same on every call. `size` is for a model that takes any.

    White noise would exercise little of a model, so these are blotches at several scales with the contrast of a photo.
    A detector's scores stay near zero on those, so it also gets drawn faces, which published detectors take for real.
    """
    height, width = card.input_size or size or DETECTOR_SIZE
    random = np.random.default_rng(0)

    def picture() -> np.ndarray:
        layers = [
            random.normal(size=(cells, cells, 1)) + 0.3 * random.normal(size=(cells, cells, 3)) for cells in (3, 7, 15)
        ]
        blotches = 120 + 30 * np.sum([cv2.resize(layer, (width, height)) for layer in layers], axis=0)
        pixels = blotches.clip(0, 255).astype(np.uint8)
        return _with_faces(pixels) if card.task == DETECTION else pixels

    return np.stack([picture() for _ in range(count)])


def _with_faces(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    for across, down, share in _FACES:
        size = share * min(height, width)
        for x, y, half_width, half_height, colour in _FEATURES.values():
            axes = (max(1, round(half_width * size)), max(1, round(half_height * size)))
            for side in (-x, x):
                centre = (round(across * width + side * size), round(down * height + y * size))
                cv2.ellipse(pixels, centre, axes, 0, 0, 360, colour, cv2.FILLED, cv2.LINE_AA)
    return cv2.GaussianBlur(pixels, (0, 0), 1)
