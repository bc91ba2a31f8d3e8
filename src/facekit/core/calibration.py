"""What calibration measured: thresholds by false-accept rate, and how they follow the faces being compared."""

import base64
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from facekit.core.errors import FacekitError

MAX_FAR = 0.1
# The very photo that was enrolled always matches.
MAX_THRESHOLD = 0.999
# For two faces that can only just be judged, the threshold rises by this share of its way to 1.
DOUBT_WEIGHT = 0.4
# For two faces in a crowd, it rises by this many times their excess similarity to that crowd.
CROWD_WEIGHT = 1.5


@dataclass(frozen=True)
class Crowds:
    """Crowded parts of the embedding space, such as that of infants, where different people score high."""

    # Each crowd's mean embedding, over many people: rows of little-endian float16, in base64.
    packed: str
    dimension: int
    # The similarity to the nearest crowd that an ordinary face stays below.
    level: float

    def __post_init__(self) -> None:
        if not (len(self.means) and np.isfinite(self.means).all() and math.isfinite(self.level)):
            raise ValueError("its crowds are empty or not finite")

    @classmethod
    def of(cls, means: np.ndarray, level: float) -> Self:
        return cls(base64.b64encode(means.astype("<f2").tobytes()).decode(), means.shape[1], level)

    @cached_property
    def means(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.packed), "<f2").reshape(-1, self.dimension).astype(np.float32)

    def excess(self, embeddings: np.ndarray) -> np.ndarray:
        return ((embeddings @ self.means.T).max(1) - self.level).clip(0)


@dataclass(frozen=True)
class Usual:
    """How a model answers to ordinary faces. Quality is judged against this."""

    # The median length of the embedding before it is normalised.
    length: float
    # The median cosine to the embedding of pictures with no face, and its spread.
    likeness: float
    spread: float

    def __post_init__(self) -> None:
        if not (0 < self.length < math.inf and -1 <= self.likeness <= 1.001 and 0 <= self.spread < 2):
            raise ValueError("the usual length or likeness is out of range")


@dataclass(frozen=True)
class Calibration:
    """Cosine thresholds, by the false-accept rate that each gave on people the model never trained on."""

    far: float
    thresholds: dict[str, float]
    people: int
    impostor_pairs: int
    # Where the rate at `threshold` lies with 95% confidence, for other people like those.
    far_range: tuple[float, float] | None = None
    crowds: Crowds | None = None
    usual: Usual | None = None
    # What it was measured on, if not the user's own photos.
    origin: str | None = None

    def __post_init__(self) -> None:
        if not all(0 < float(far) < 1 and -1 <= value <= 1.001 for far, value in self.thresholds.items()):
            raise ValueError("a threshold or its false-accept rate is out of range")
        if f"{self.far:g}" not in self.thresholds:
            raise ValueError(f"no threshold for the false-accept rate {self.far:g}")
        if self.far_range is not None and not 0 <= self.far_range[0] <= self.far_range[1] <= 1:
            raise ValueError("the range of the false-accept rate is out of range")

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "far_range": lambda x: (x[0], x[1]),
            "crowds": lambda x: Crowds(**x),
            "usual": lambda x: Usual(**x),
        }
        return cls(**values | {key: build(values[key]) for key, build in parts.items() if values.get(key) is not None})

    def summary(self) -> dict[str, Any]:
        """For people to read: the crowds are only counted."""
        return {"threshold": self.threshold, **asdict(self), "crowds": len(self.crowds.means) if self.crowds else 0}

    @property
    def threshold(self) -> float:
        return self.thresholds[f"{self.far:g}"]

    def threshold_at(self, far: float) -> tuple[float, bool]:
        """The threshold for any rate, and whether it is extrapolated.

        Between and beyond the measured rates, atanh(threshold) is taken as a straight line in log(rate). The tail
        of impostor scores falls faster than that, so beyond them the line errs on the strict side.
        """
        points = sorted((-math.log(float(rate)), value) for rate, value in self.thresholds.items())
        wanted = -math.log(far)
        above = next((index for index, point in enumerate(points) if point[0] >= wanted - 1e-9), None)
        if above == 0:
            return points[0][1], False
        if len(points) < 2:
            raise FacekitError(
                f"the calibration had too few people to judge a false-accept rate of {far:.1g}; calibrate on more"
            )
        (x0, y0), (x1, y1) = (points[-3:][0], points[-1]) if above is None else points[above - 1 : above + 1]
        z0, z1 = np.arctanh(np.clip([y0, y1], -MAX_THRESHOLD, MAX_THRESHOLD))
        return min(math.tanh(z0 + (z1 - z0) * (wanted - x0) / (x1 - x0)), MAX_THRESHOLD), above is None


@dataclass(frozen=True)
class Bridge:
    """Thresholds for a model's embeddings against those of a model that it was made from."""

    fingerprints: tuple[str, ...]
    calibration: Calibration

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(tuple(map(str, values["fingerprints"])), Calibration.from_json(values["calibration"]))


def caution(embeddings: np.ndarray, qualities: np.ndarray, threshold: float, crowds: Crowds | None) -> np.ndarray:
    """Two numbers for each face. The dot product of two faces' numbers is how far their threshold rises.

    Poor faces resemble each other, and so do faces in one crowd, but neither resembles an ordinary face. So the
    threshold rises only as far as both faces call for it, and it never falls.
    """
    doubt = (2 * (1 - np.asarray(qualities))).clip(0, 1)
    crowding = crowds.excess(embeddings) if crowds else np.zeros(len(embeddings))
    squares = [DOUBT_WEIGHT * max(1 - threshold, 0) * doubt, CROWD_WEIGHT * crowding]
    return np.sqrt(np.stack(squares, axis=1), dtype=np.float32)


def one_in(rate: float) -> str:
    return f"1 in {float(f'{1 / rate:.2g}'):,.0f}"
