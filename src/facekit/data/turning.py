"""A turned head from a frontal crop, for photo sets that have no profiles.

The crop is draped over a plain head, turned about its upright axis, and aligned again by its five landmarks, as a
detector's crop of a real profile would be. It is no likeness, but it wakes the channels that profiles use.
"""

import functools
from typing import Any

import albumentations as A
import cv2
import numpy as np

from facekit.core.alignment import TEMPLATE, TEMPLATE_SIZE, similarity_transform

# In the template's pixels.
MIDDLE, HALF_WIDTH, DEPTH = 56, 44, 52
# Bumps on the head: the row of the centre, half the width, half the height, and the depth.
FEATURES = {"nose": (69, 7, 11, 15), "lips": (91, 14, 6, 4)}


def _depth(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # The head narrows and falls back towards the chin and the crown.
    taper = np.sqrt(1 - np.clip((y - 62) / 80, -0.95, 0.95) ** 2)
    skull = DEPTH * np.sqrt(taper * np.clip(1 - ((x - MIDDLE) / (HALF_WIDTH * taper)) ** 2, 0, 1))
    return skull + sum(
        depth * np.exp(-(((x - MIDDLE) / width) ** 2 + ((y - row) / height) ** 2))
        for row, width, height, depth in FEATURES.values()
    )


@functools.cache
def _sources(degrees: int, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel of a head turned to the right, the column and row of the frontal crop that it shows."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))

    def turned(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        # What lies beside the head is background, which does not shrink.
        beside = (x - MIDDLE) - (x - MIDDLE).clip(-HALF_WIDTH, HALF_WIDTH)
        return (x - MIDDLE - beside) * cosine + _depth(x, y) * sine + beside

    back = cv2.invertAffineTransform(similarity_transform(np.c_[turned(*TEMPLATE.T), TEMPLATE[:, 1]], TEMPLATE))
    scale, margin = size[0] / TEMPLATE_SIZE, (size[1] - size[0]) / 2
    rows, columns = np.indices(size)
    across, down = np.tensordot(back, [(columns - margin) / scale, rows / scale, np.ones(size)], 1)
    xs, sources = np.arange(-TEMPLATE_SIZE, 2 * TEMPLATE_SIZE, 0.5), np.zeros(size)
    for row in np.unique(down.round()):
        # The nearer parts of the face hide the farther ones.
        seen, here = np.maximum.accumulate(turned(xs, np.full_like(xs, row))), down.round() == row
        sources[here] = np.interp(across[here], seen, xs)
    return (sources * scale + margin).astype(np.float32), (down * scale).astype(np.float32)


class Turn(A.ImageOnlyTransform):
    """Turns the head to the right by an angle in this range. Mirror the result to get both sides."""

    def __init__(self, degrees: tuple[int, int], p: float) -> None:
        super().__init__(p=p)
        self.degrees = degrees

    def get_params(self) -> dict[str, Any]:
        return {"angle": self.py_random.randrange(*self.degrees, 3)}

    def apply(self, img: np.ndarray, angle: int, **_: Any) -> np.ndarray:
        return cv2.remap(img, *_sources(angle, img.shape[:2]), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
