from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from facekit.core.face import Face


@dataclass(frozen=True)
class Scan:
    """One photo or video frame of many. A file that could not be read has an error and no faces."""

    # A stream's URL has *** in place of its password.
    path: str
    faces: list[Face]
    # A row for each face, unless embedding was turned off.
    embeddings: np.ndarray
    error: str | None = None
    frame: int | None = None
    # In a video, a number for each face that stays the same while it is followed.
    tracks: list[int] | None = None
    # Seconds since the video began.
    time: float | None = None
    # When the frame of a camera or a stream arrived.
    timestamp: datetime | None = None

    @property
    def place(self) -> str:
        if self.time is None:
            return self.path
        return f"{self.path}, frame {self.frame} at {moment_text(self.time, self.timestamp)}"

    def to_json(self, faces: list[dict[str, Any]]) -> dict[str, Any]:
        """`faces` is what to say about each face."""
        if self.tracks is None or self.time is None:
            return {"path": self.path, "faces": faces}
        return {
            "path": self.path,
            "frame": self.frame,
            "time": round(self.time, 3),
            "timestamp": timestamp_text(self.timestamp),
            "faces": [face | {"track": track} for face, track in zip(faces, self.tracks, strict=True)],
        }


def timestamp_text(timestamp: datetime | None) -> str | None:
    return timestamp.isoformat(timespec="milliseconds") if timestamp else None


def moment_text(time: float, timestamp: datetime | None) -> str:
    """For people: the local time of day if the source is live, and else the position in the video."""
    if timestamp:
        return timestamp.astimezone().strftime("%Y-%m-%d %H:%M:%S.%f")[:-4]
    minutes, hundredths = divmod(round(time * 100), 6000)
    return f"{minutes}:{hundredths / 100:05.2f}"
