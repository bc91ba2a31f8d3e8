"""The five-point alignment that recognisers expect."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from facekit.core.image import LazyPhoto

TEMPLATE_SIZE = 112
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
# A JPEG that was decoded small is decoded again only for a face that would be enlarged more than this.
MAX_ENLARGEMENT = 1.6
# From the corner of a pixel to its centre.
_HALF = 0.5 + 0.5j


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
    """The crop of this height and width in which the landmarks lie nearest to the template."""
    turn, _, shift = [1, 1j] @ similarity_transform(landmarks, template(size))
    # Landmarks that all lie on one point give no scale.
    turn = turn or 1
    return cut_out(photo, -shift / turn, 1 / turn, size)


def cut_out(photo: LazyPhoto, origin: complex, step: complex, size: tuple[int, int]) -> np.ndarray:
    """The picture whose pixel z, as a complex number, shows the photo at `origin + step * z`."""
    pixels, scale = photo.pixels(1 / abs(step) / MAX_ENLARGEMENT)
    origin, step = (origin + _HALF) * scale - _HALF, step * scale
    if abs(step) > 2:
        # Bilinear sampling of a large face would alias, so average its surroundings down first.
        centre, reach = origin + step * complex(*size[::-1]) / 2, 0.75 * abs(step) * max(size)
        left, top = (int(min(max(x - reach, 0), end - 1)) for x, end in _axes(centre, pixels))
        right, bottom = (int(min(max(x + reach, 1), end)) for x, end in _axes(centre, pixels))
        pixels, origin = pixels[top:bottom, left:right], origin - complex(left, top)
        while abs(step) > 2 and min(pixels.shape[:2]) >= 2:
            pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            origin, step = (origin + _HALF) / 2 - _HALF, step / 2
    matrix = np.array([[step.real, -step.imag, origin.real], [step.imag, step.real, origin.imag]])
    return cv2.warpAffine(pixels, matrix, size[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def _axes(point: complex, pixels: np.ndarray) -> list[tuple[float, int]]:
    return [(point.real, pixels.shape[1]), (point.imag, pixels.shape[0])]
