"""A number for each face that stays the same while it is followed. No name depends on it."""

import itertools
from dataclasses import dataclass

import cv2
import numpy as np

from facekit.core.face import Face
from facekit.core.image import LazyPhoto
from facekit.core.scenes import overlaps
from facekit.inference.frames.capture import Frame

MIN_OVERLAP = 0.3
# A face that is missed for more frames than this, or for longer, starts a new track.
PATIENCE_FRAMES, PATIENCE_SECONDS = 5, 2.0
# After a cut, another person can stand in the same place: the face's thumbnail must stay alike too.
THUMBNAIL, MIN_LIKENESS = (16, 16), 0.8
# A dissolve changes the thumbnail slowly, so the embedding is compared with the track's first.
MIN_SIMILARITY = 0.3


@dataclass(frozen=True)
class _Track:
    number: int
    face: Face
    thumbnail: np.ndarray
    first_embedding: np.ndarray | None
    step: int
    time: float

    def fits(self, thumbnail: np.ndarray, embedding: np.ndarray | None) -> bool:
        if embedding is not None and self.first_embedding is not None:
            return bool(self.first_embedding @ embedding >= MIN_SIMILARITY)
        return bool(self.thumbnail @ thumbnail >= MIN_LIKENESS)


class Tracker:
    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._numbers, self._step = itertools.count(), 0

    def follow(self, frame: Frame, faces: list[Face], embeddings: np.ndarray) -> list[int]:
        """The track of each face in the next frame. `embeddings` may be empty."""
        self._step += 1
        waiting = [
            track
            for track in self._tracks
            if self._step - track.step <= PATIENCE_FRAMES and frame.time - track.time <= PATIENCE_SECONDS
        ]
        shared = overlaps(*(np.reshape([x.box for x in side], (-1, 4)) for side in (faces, [x.face for x in waiting])))
        present = []
        for index, (face, row) in enumerate(zip(faces, shared, strict=True)):
            thumbnail = _thumbnail(frame.photo, face)
            embedding = embeddings[index] if len(embeddings) and not face.problem else None
            track = waiting[row.argmax()] if row.max(initial=0) >= MIN_OVERLAP else None
            if track and track.fits(thumbnail, embedding):
                shared[:, row.argmax()] = 0
                number, first = track.number, embedding if track.first_embedding is None else track.first_embedding
            else:
                number, first = next(self._numbers), embedding
            present.append(_Track(number, face, thumbnail, first, self._step, frame.time))
        numbers = [track.number for track in present]
        self._tracks = [track for track in waiting if track.number not in numbers] + present
        return numbers


def _thumbnail(photo: LazyPhoto, face: Face) -> np.ndarray:
    x1, y1, x2, y2 = face.box
    patch = cv2.getRectSubPix(photo.pixels()[0], (int(x2 - x1) + 1, int(y2 - y1) + 1), ((x1 + x2) / 2, (y1 + y2) / 2))
    values = cv2.resize(patch, THUMBNAIL, interpolation=cv2.INTER_AREA).mean(2).ravel()
    values -= values.mean()
    return values / (np.linalg.norm(values) + 1e-9)
