"""Rough portraits on the alignment template, for checks that have no photos to work with."""

import cv2
import numpy as np

from facekit.core.alignment import TEMPLATE, TEMPLATE_SIZE, similarity_transform, template


def drawn_faces(count: int, size: tuple[int, int]) -> np.ndarray:
    """uint8 RGB of shape [count, height, width, 3], each with other features, and the same on every call."""
    random, to_size = np.random.default_rng(0), similarity_transform(TEMPLATE, template(size))
    faces = [cv2.warpAffine(_draw(random), to_size, size[::-1], borderMode=cv2.BORDER_REPLICATE) for _ in range(count)]
    return np.stack(faces).clip(0, 255).astype(np.uint8)


def _draw(random: np.random.Generator) -> np.ndarray:
    rows, columns = np.mgrid[:TEMPLATE_SIZE, :TEMPLATE_SIZE]
    skin, hair = np.array([190.0, 145, 120]), random.uniform(20, 110) * np.array([1, 0.8, 0.7])
    picture = np.zeros((TEMPLATE_SIZE, TEMPLATE_SIZE, 3)) + random.uniform(60, 170, 3)
    # Soft ellipses, each on both sides: distance from the middle, row, half width, half height and colour.
    for offset, row, half_width, half_height, colour in (
        (0, 50, 54, 66, hair),
        (0, 64, 42, 52, skin),
        (18, 51, 12, 8, 0.7 * skin),
        (19, 41, 11, 2.5, hair),
        (18, 52, 7, 3, np.full(3, 170)),
        (18, 52, 3, 3, np.full(3, 35)),
        (5, 74, 4, 2, 0.5 * skin),
        (0, 92, 15, 4, 0.6 * skin),
    ):
        across = (abs(columns - 56) - offset) / (half_width * random.uniform(0.8, 1.2))
        down = (rows - row - random.normal(0, 1)) / (half_height * random.uniform(0.8, 1.2))
        inside = ((1 - np.hypot(across, down)) * min(half_height, 6) + 0.5).clip(0, 1)[..., None]
        picture += inside * (colour - picture)
    for cells in (4, 10, 25):
        shade = cv2.resize(random.normal(0, 0.06, (cells, cells)), picture.shape[:2], interpolation=cv2.INTER_CUBIC)
        picture *= 1 + (shade + shade[:, ::-1])[..., None]
    return picture.astype(np.float32)
