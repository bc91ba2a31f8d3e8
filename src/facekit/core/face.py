from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Face:
    """A detected face, in the pixel coordinates of the photo as displayed."""

    box: tuple[float, float, float, float]
    score: float
    # Eyes, nose and mouth corners, left to right as seen.
    landmarks: tuple[tuple[float, float], ...]
    # From 0 to 1, once a recogniser has seen the face. Below 0.5 it cannot be judged, and `problem` says why.
    quality: float | None = None
    problem: str | None = None

    @classmethod
    def from_row(cls, row: np.ndarray) -> "Face":
        """From x1, y1, x2, y2, score and five x, y."""
        x1, y1, x2, y2, score, *points = row.tolist()
        return cls((x1, y1, x2, y2), score, tuple(zip(points[::2], points[1::2], strict=True)))

    @classmethod
    def unplaced(cls, quality: float | None = None) -> "Face":
        """For an embedding whose photo is not at hand."""
        return cls((0, 0, 0, 0), 1.0, (), quality)

    @property
    def size(self) -> float:
        """The side of a square with the box's area."""
        x1, y1, x2, y2 = self.box
        return max((x2 - x1) * (y2 - y1), 0.0) ** 0.5

    def to_json(self) -> dict[str, Any]:
        judged = {} if self.quality is None else {"quality": round(self.quality, 3), "problem": self.problem}
        return {
            "box": [round(value, 1) for value in self.box],
            "score": round(self.score, 4),
            "landmarks": [[round(x, 1), round(y, 1)] for x, y in self.landmarks],
            **judged,
        }
