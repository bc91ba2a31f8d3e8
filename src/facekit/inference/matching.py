"""Deciding whether the nearest enrolled face is near enough."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from facekit.core.calibration import MAX_THRESHOLD, Calibration, caution
from facekit.core.face import Face

# The share of strangers that may be given a name.
DEFAULT_FAR = 0.01
MAX_SCORES = 32_000_000
# A face's own crowd is measured by its similarity to the fifth nearest other person in the gallery.
NEIGHBOUR, LEAST_FACES = 5, 20
# Ordinary faces scatter about this far around what the calibration expects of that similarity.
SLACK = 0.05


@dataclass(frozen=True)
class Enrolled:
    """The faces at one moment. `names` may grow past the arrays' length."""

    names: list[str]
    vectors: np.ndarray
    qualities: np.ndarray

    def __len__(self) -> int:
        return len(self.vectors)


@dataclass(frozen=True)
class Match:
    # None for a stranger, and for a face that cannot be judged.
    name: str | None
    # To the nearest enrolled face. None if the gallery is empty.
    similarity: float | None
    # What that similarity had to reach.
    threshold: float | None = None
    quality: float | None = None
    # Why the face could not be judged.
    problem: str | None = None

    def __str__(self) -> str:
        if self.problem:
            return f"cannot be judged: {self.problem}"
        return (self.name or "unknown") + ("" if self.similarity is None else f" ({self.similarity:.3f})")

    def to_json(self, face: Face | None = None) -> dict[str, Any]:
        box = {"box": face.to_json()["box"]} if face else {}
        return asdict(self) | {"quality": self.quality and round(self.quality, 3)} | box


@dataclass(frozen=True)
class Rule:
    """The threshold for a gallery of some size, at which `far` of strangers get a name."""

    calibration: Calibration
    far: float
    faces: int

    @property
    def pair_rate(self) -> float:
        # A stranger has a chance against each enrolled face.
        return min(self.calibration.far, self.far / max(self.faces, 1))

    def threshold(self) -> tuple[float, bool]:
        calibration = self.calibration
        # `far` is a limit, so allow for the calibration's rates being at the top of their range.
        understated = calibration.far_range[1] / calibration.far if calibration.far_range else 1
        wanted = min(calibration.far, self.far / max(self.faces, 1) / max(understated, 1))
        return calibration.threshold_at(wanted)[0], calibration.threshold_at(self.pair_rate)[1]

    def match(self, faces: Sequence[Face], queries: np.ndarray, enrolled: Enrolled) -> list[Match]:
        """The exact nearest enrolled face to each query."""
        base, step, matches = self.threshold()[0], max(1, MAX_SCORES // len(enrolled)), []
        for start in range(0, len(queries), step):
            batch = queries[start : start + step]
            for face, query, scores in zip(faces[start:], batch, batch @ enrolled.vectors.T, strict=False):
                nearest = int(scores.argmax())
                similarity, threshold = float(scores[nearest]), base
                if similarity >= base and not face.problem:
                    rise = max(
                        self._pair_rise(face, query, enrolled, nearest), self._own_rise(scores, enrolled, nearest)
                    )
                    threshold = max(base, min(base + rise, MAX_THRESHOLD))
                name = enrolled.names[nearest] if similarity >= threshold and not face.problem else None
                matches.append(Match(name, similarity, threshold, face.quality, face.problem))
        return matches

    def _pair_rise(self, face: Face, query: np.ndarray, enrolled: Enrolled, nearest: int) -> float:
        vectors = np.stack([query, enrolled.vectors[nearest]])
        qualities = np.array([1 if face.quality is None else face.quality, enrolled.qualities[nearest]])
        first, second = caution(vectors, qualities, self.calibration.threshold, self.calibration.crowds)
        return float(first @ second)

    def _own_rise(self, scores: np.ndarray, enrolled: Enrolled, nearest: int) -> float:
        """How much closer other enrolled people are to this face than strangers usually are."""
        if len(scores) < LEAST_FACES:
            return 0.0
        expected = self.calibration.threshold_at(NEIGHBOUR / len(scores))[0] + SLACK
        close, people = np.flatnonzero(scores > expected), {enrolled.names[nearest]}
        for index in close[np.argsort(-scores[close])]:
            people.add(enrolled.names[index])
            if len(people) > NEIGHBOUR:
                return float(scores[index]) - expected
        return 0.0
