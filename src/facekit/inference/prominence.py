"""Which of a photo's faces is its subject."""

import math

from facekit.core.errors import NoFaceError
from facekit.core.face import Face
from facekit.core.image import LazyPhoto

# The subject's box has at least this many times the area of any other.
DOMINANCE = 2.0


def _visible_area(face: Face, photo: LazyPhoto) -> float:
    x1, y1, x2, y2 = face.box
    return max(min(x2, photo.width) - max(x1, 0), 0) * max(min(y2, photo.height) - max(y1, 0), 0)


def most_prominent(faces: list[Face], photo: LazyPhoto) -> Face:
    """Large and near the centre, which is how data sets frame their subject."""
    if not faces:
        raise NoFaceError(f"{photo.name}: no face found")

    def prominence(face: Face) -> float:
        x1, y1, x2, y2 = face.box
        off_centre = math.hypot((x1 + x2) / photo.width - 1, (y1 + y2) / photo.height - 1)
        return _visible_area(face, photo) * math.exp(-3 * off_centre**2)

    return max(faces, key=prominence)


def dominant(faces: list[Face], photo: LazyPhoto) -> Face:
    """The subject, where a mistake would let a bystander match."""
    face = most_prominent(faces, photo)
    if any(DOMINANCE * _visible_area(x, photo) > _visible_area(face, photo) for x in faces if x is not face):
        raise NoFaceError(f"{photo.name}: has {len(faces)} faces and none clearly dominates; crop it to one")
    return face
