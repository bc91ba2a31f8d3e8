"""Spoilt copies of aligned crops. Calibration learns from them where poor faces crowd, and reports score them."""

from collections.abc import Callable

import cv2
import numpy as np

from facekit.core.alignment import template

Spoiler = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def shaken(pixels: np.ndarray, length: int, degrees: float) -> np.ndarray:
    line = np.zeros((length, length), np.float32)
    line[length // 2] = 1
    turned = cv2.warpAffine(line, cv2.getRotationMatrix2D((length // 2, length // 2), degrees, 1), line.shape)
    return cv2.filter2D(pixels, -1, turned / turned.sum())


def _covered(crop: np.ndarray, random: np.random.Generator, eyes: bool) -> np.ndarray:
    """By sunglasses or a mask, with some texture, as real ones have."""
    points, unit, cover = template(crop.shape[:2]), len(crop) / 112, np.zeros(crop.shape[:2], np.uint8)
    ellipses = [(x, (16, 11)) for x in points[:2]] if eyes else [(points[3:].mean(0), (40, 29))]
    for centre, axes in ellipses:
        cv2.ellipse(cover, centre.round().astype(int), [round(unit * x) for x in axes], 0, 0, 360, 1, cv2.FILLED)
    colour = random.uniform(10, 40) if eyes else random.uniform(150, 230, 3)
    return np.where(cover[..., None], colour + 0.1 * crop + random.normal(0, 3, crop.shape), crop)


def blurred(crop: np.ndarray, sigma: float) -> np.ndarray:
    """`sigma` is in pixels of a 112-pixel crop."""
    return cv2.GaussianBlur(crop, (0, 0), sigma * len(crop) / 112)


def shrunk(crop: np.ndarray, share: float) -> np.ndarray:
    return cv2.resize(cv2.resize(crop, None, fx=share, fy=share, interpolation=cv2.INTER_AREA), crop.shape[1::-1])


SPOILERS: tuple[Spoiler, ...] = (
    lambda crop, random: blurred(crop, random.uniform(1.5, 2.5)),
    lambda crop, random: shaken(crop, 1 + 2 * round(len(crop) / 28), random.uniform(0, 180)),
    lambda crop, random: crop * random.uniform(0.1, 0.2) + random.normal(0, 2, crop.shape),
    lambda crop, random: crop * random.uniform(1.6, 2.2),
    lambda crop, random: _covered(crop, random, eyes=True),
    lambda crop, random: _covered(crop, random, eyes=False),
    lambda crop, random: shrunk(crop, random.uniform(0.25, 0.35)),
)


def degraded(crop: np.ndarray, number: int) -> np.ndarray:
    """The kinds take turns, and the same number always gives the same copy."""
    return SPOILERS[number % len(SPOILERS)](crop, np.random.default_rng(number)).clip(0, 255).astype(np.uint8)
