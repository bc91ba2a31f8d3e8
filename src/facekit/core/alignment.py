"""The five-point alignment that recognisers expect."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from facekit.core.image import LazyPhoto, resize

TEMPLATE_SIZE = 112
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
# A JPEG that was decoded small is decoded again only for a face that would be enlarged more than this.
MAX_ENLARGEMENT = 1.6


def template(size: tuple[int, int]) -> np.ndarray:
    """Scaled to the crop's height and centred in its width."""
    height, width = size
    return TEMPLATE * height / TEMPLATE_SIZE + [(width - height) / 2, 0]


def similarity_transform(source: ArrayLike, target: ArrayLike) -> np.ndarray:
    """The 2 x 3 least-squares similarity without reflection. As complex numbers it is a straight-line fit."""
    z, w = np.asarray(source) @ [1, 1j], np.asarray(target) @ [1, 1j]
    z_mean, w_mean = z.sum() / len(z), w.sum() / len(w)
    z = z - z_mean
    turn = np.vdot(z, w) / max(np.vdot(z, z).real, 1e-12)
    shift = w_mean - turn * z_mean
    return np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])


def align(photo: LazyPhoto, landmarks: ArrayLike, size: tuple[int, int]) -> np.ndarray:
    return warp(photo, landmarks, template(size), size)


def warp(photo: LazyPhoto, landmarks: ArrayLike, target: ArrayLike, size: tuple[int, int]) -> np.ndarray:
    """The picture of this height and width in which the landmarks lie nearest to their targets."""
    matrix = similarity_transform(landmarks, target)
    zoom = float(np.hypot(*matrix[0, :2]))
    pixels, scale = photo.pixels(zoom / MAX_ENLARGEMENT)
    if scale != 1 or zoom < 0.5:
        points = (np.asarray(landmarks) + 0.5) * scale - 0.5
        if 0 < zoom < 0.5 * scale:
            pixels, points = _shrink_around(pixels, points, zoom / scale, max(size))
        matrix = similarity_transform(points, target)
    return cv2.warpAffine(pixels, matrix, size[::-1])


def _shrink_around(pixels: np.ndarray, points: np.ndarray, zoom: float, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Bilinear sampling of a large face would alias, so average its surroundings down first."""
    limits = np.array(pixels.shape[1::-1])
    start = (points.mean(0) - side / zoom).clip(0, limits - 1).astype(int)
    end = (points.mean(0) + side / zoom).clip(start + 1, limits).astype(int)
    small = np.maximum(((end - start) * zoom * 1.5).astype(int), 1)
    region = resize(pixels[start[1] : end[1], start[0] : end[0]], *small)
    return region, (points - start + 0.5) * small / (end - start) - 0.5
