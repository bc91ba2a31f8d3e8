"""Whether a face can be judged, from its crop and from the recogniser's answer to it.

Each sign of trouble gives a doubt: 0 where ordinary faces lie, and 1 where different people start to look alike. The
face's quality is 1 less half the length of that vector of doubts, so that below 0.5 it is refused.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np

from facekit.core.alignment import TEMPLATE_SIZE
from facekit.core.card import ModelCard
from facekit.core.face import Face
from facekit.core.image import resize

LEAST_QUALITY = 0.5
SMALL = "it is too small; use a photo in which it is at least 40 pixels across"
BLURRED = "it is blurred or shaken; use a sharper photo"
BURNT_OUT = "it is overexposed; use a photo with less light"
FAINT = "it is too dark or faint; use a photo with more light and contrast"
NOISY = "it is too noisy; use a photo taken with more light"
FLAT = "much of it is covered, cut off, pixelated or lost to compression; use a photo that shows all of it"
FEATURELESS = "the recogniser finds too little of a face in it; use a clearer photo, taken from the front"

_WINDOW = 96
# In decibels, the detail that a sharp face has in each direction, from left-right round to left-right again.
_USUAL_DETAIL = np.array([-20.1, -20.8, -21.2, -20.8, -19.7, -18.0, -16.0, -18.0, -19.7, -20.8, -21.2, -20.8])
_NON_FACES = 16


def _ramp(value: float, harmless: float, too_much: float) -> float:
    return min(max((value - harmless) / (too_much - harmless), 0.0), 2.0)


@cache
def _bands() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A window; the weights of the spectrum for detail in each direction against coarse shape; and for noise."""
    taper = np.hanning(_WINDOW + 2)[1:-1]
    down, across = (x.ravel() for x in np.meshgrid(np.fft.fftfreq(_WINDOW), np.fft.rfftfreq(_WINDOW), indexing="ij"))
    frequency, direction = np.hypot(down, across), np.arctan2(down, across)

    def band(longest: float, shortest: float) -> np.ndarray:
        return (frequency >= 1 / longest) & (frequency < 1 / shortest)

    angles = np.arange(len(_USUAL_DETAIL))[:, None] * np.pi / len(_USUAL_DETAIL)
    fine, coarse = band(12, 5) & (np.abs(np.sin(direction - angles)) < 0.25), band(48, 20)
    detail = fine / fine.sum(1, keepdims=True) - coarse / coarse.sum()
    window, noise = np.outer(taper, taper), np.stack([band(3.2, 1), band(21, 4.6)])
    return window.astype(np.float32), detail.astype(np.float32), noise.astype(np.float32)


def picture_doubts(crop: np.ndarray, size: float) -> dict[str, float]:
    """By reason. `size` is that of the face in the photo that the aligned crop came from."""
    grey = cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY)
    if grey.shape != (TEMPLATE_SIZE, TEMPLATE_SIZE):
        width = max(1, round(grey.shape[1] * TEMPLATE_SIZE / len(grey)))
        grey, margin = resize(grey, width, TEMPLATE_SIZE), max(0, TEMPLATE_SIZE - width + 1) // 2
        grey = np.pad(grey, ((0, 0), (margin, margin)), "edge")[:, max(0, width - TEMPLATE_SIZE) // 2 :]
    window, detail, noise = _bands()
    head, features = grey[16:, 8:104].astype(np.float32), grey[38:102, 24:88]
    spectrum = cv2.dft((head - np.vdot(head, window) / window.sum()) * window, flags=cv2.DFT_COMPLEX_OUTPUT)
    halves = np.square(spectrum[:, : _WINDOW // 2 + 1]).reshape(-1, 2)
    power = halves[:, 0] + halves[:, 1] + 1e-3
    # Shake wipes out the detail in one direction only, so take the worst.
    sharpness = float((detail @ (10 * np.log10(power)) - _USUAL_DETAIL).min())
    grain, signal = (noise @ power).tolist()
    edges = cv2.morphologyEx(features, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    burnt = np.count_nonzero(features >= 245) / features.size
    flat = np.count_nonzero((edges == 0) & (features < 245)) / features.size
    return {
        SMALL: _ramp(size, 40, 20),
        BLURRED: _ramp(sharpness, -6.5, -15),
        BURNT_OUT: _ramp(burnt, 0.1, 0.55),
        FAINT: _ramp(math.log2(cv2.meanStdDev(features)[1].item() + 0.01), 4, 1.6),
        NOISY: _ramp(10 * math.log10(grain / signal), -15, -4),
        FLAT: _ramp(flat, 0.04, 0.35),
    }


def non_faces(size: tuple[int, int]) -> np.ndarray:
    """Smooth and textured pictures of nothing, the same on every call."""
    random = np.random.default_rng(1)

    def picture(scales: tuple[int, ...]) -> np.ndarray:
        layers = [random.normal(size=(n, n, 1)) + 0.3 * random.normal(size=(n, n, 3)) for n in scales]
        blotches = np.sum([cv2.resize(x, size[::-1], interpolation=cv2.INTER_CUBIC) for x in layers], axis=0)
        return (random.uniform(70, 170) + 28 * blotches).clip(0, 255).astype(np.uint8)

    return np.stack([picture((3, 7, 15) if index % 2 else (4, 10, 25, 60)) for index in range(_NON_FACES)])


@dataclass(frozen=True)
class Judge:
    """Knows one recogniser's answer to pictures with no face, which is also its answer to faces that it cannot read."""

    card: ModelCard
    direction: np.ndarray
    # The median length of those embeddings.
    length: float

    @classmethod
    def of(cls, card: ModelCard, raw: np.ndarray) -> "Judge":
        """From the raw embeddings of `non_faces`."""
        lengths = np.linalg.norm(raw, axis=1, keepdims=True) + 1e-12
        mean = (raw / lengths).mean(0)
        return cls(card, mean / (np.linalg.norm(mean) + 1e-12), float(np.median(lengths)))

    def judged(self, face: Face, crop: np.ndarray, embedding: np.ndarray, length: float) -> Face:
        doubts = picture_doubts(crop, face.size) | {FEATURELESS: self._doubt(embedding, length)}
        return with_doubts(face, doubts)

    def without_picture(self, embeddings: np.ndarray) -> list[Face]:
        """What can be told from unit vectors alone, on faces that have nothing else."""
        return [with_doubts(Face.unplaced(), {FEATURELESS: self._doubt(row, math.inf)}) for row in embeddings]

    def _doubt(self, embedding: np.ndarray, length: float) -> float:
        likeness, calibration = float(embedding @ self.direction), self.card.calibration
        if not (calibration and (usual := calibration.usual)):
            # With nothing measured, the bar is to match the pictures of nothing as strangers hardly ever match.
            known = calibration and len(calibration.thresholds) > 1
            bar = max(calibration.threshold_at(1e-4)[0], 0.4) if calibration and known else 0.5
            return _ramp(likeness, bar - 0.35 * (1 - bar), bar)
        harmless = usual.likeness + 1.5 * usual.spread
        doubt = _ramp(likeness, harmless, max(harmless + 2.5 * usual.spread + 1e-3, calibration.threshold + 0.05))
        # Only some models give short embeddings for what they cannot read.
        short = _ramp(length / usual.length, 0.85, 0.5) if self.length < 0.75 * usual.length else 0.0
        return math.hypot(doubt, short)


def with_doubts(face: Face, doubts: dict[str, float]) -> Face:
    quality = max(0.0, 1 - math.hypot(*doubts.values()) / 2)
    # The first reasons are the likelier causes of the later ones.
    worst = max(doubts, key=lambda reason: min(doubts[reason], 0.9))
    return replace(face, quality=quality, problem=worst if quality < LEAST_QUALITY else None)
