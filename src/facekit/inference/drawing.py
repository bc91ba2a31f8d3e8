"""Boxes and labels on a picture."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from facekit.core.face import Face

Colour = tuple[int, int, int]
GREEN, AMBER, GREY, RED, BLACK = (0, 220, 90), (255, 190, 40), (190, 190, 190), (255, 70, 70), (0, 0, 0)
# A smaller face would vanish under its score and landmarks.
LABELLED_SIZE = 32
_FONT = cv2.FontFace("sans")
_WEIGHT = 500


class Mark(NamedTuple):
    face: Face
    # May be empty.
    label: str
    colour: Colour = GREEN
    landmarks: bool = False


def score_marks(faces: Sequence[Face]) -> list[Mark]:
    """A detector's view of each face."""
    return [Mark(x, f"{x.score:.2f}", landmarks=True) if x.size >= LABELLED_SIZE else Mark(x, "") for x in faces]


def draw_faces(pixels: np.ndarray, faces: Sequence[Face]) -> np.ndarray:
    return draw_marks(pixels, score_marks(faces))


def draw_marks(pixels: np.ndarray, marks: Sequence[Mark]) -> np.ndarray:
    picture = pixels.copy()
    for face, _, colour, landmarks in marks:
        x1, y1, x2, y2 = map(round, face.box)
        line = max(1, round(min(face.size / 20, max(picture.shape) / 400)))
        cv2.rectangle(picture, (x1, y1), (x2, y2), colour, line)
        for x, y in face.landmarks if landmarks else ():
            cv2.circle(picture, (round(x), round(y)), line + 1, RED, cv2.FILLED)
    # After the boxes, and the largest face's last, so that nothing crosses it.
    for mark in reversed(marks):
        if mark.label:
            _draw_label(picture, mark)
    return picture


def _draw_label(picture: np.ndarray, mark: Mark) -> None:
    """On a plate above the box, moved where need be to stay inside the picture."""
    size = max(11, round(min(mark.face.size / 4, max(picture.shape) / 50)))
    margin = size // 4
    width = cv2.getTextSize(picture.shape[1::-1], mark.label, (0, size), _FONT, size, _WEIGHT)[2] + 2 * margin
    height = size + 2 * margin
    left = max(0, min(round(mark.face.box[0]), picture.shape[1] - width))
    top = max(0, round(mark.face.box[1]) - height)
    cv2.rectangle(picture, (left, top), (left + width, top + height), mark.colour, cv2.FILLED)
    cv2.putText(picture, mark.label, (left + margin, top + size + margin // 2), BLACK, _FONT, size, _WEIGHT)
