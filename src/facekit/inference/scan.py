from dataclasses import dataclass

import numpy as np

from facekit.core.face import Face


@dataclass(frozen=True)
class Scan:
    """One photo or video frame of many. A file that could not be read has an error and no faces."""

    path: str
    faces: list[Face]
    # A row for each face, unless embedding was turned off.
    embeddings: np.ndarray
    error: str | None = None
    frame: int | None = None
    # In a video, a number for each face that stays the same while it is followed.
    tracks: list[int] | None = None
