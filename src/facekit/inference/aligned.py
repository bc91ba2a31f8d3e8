"""Images that the user says are aligned crops already. Whole photos taken for crops would all match each other."""

import cmath
import math

import cv2
import numpy as np

from facekit.core.alignment import TEMPLATE, TEMPLATE_SIZE, similarity_transform, template
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.image import LazyPhoto, resize
from facekit.inference.detectors.base import SCORE, Detector
from facekit.inference.detectors.upright import CLOSE, UprightDetector

# How far a crop's landmarks may lie from the template. Aligners differ by far less, except on profiles.
MOST_SHIFT, MOST_ZOOM, MOST_TILT = 0.14 * TEMPLATE_SIZE, 1.3, math.radians(35)
PROFILE_LEEWAY = 2
# The size of a face's box, as a share of the crop's height.
FACE_SHARE = 0.83


def whole_face(photo: LazyPhoto) -> Face:
    points = template((photo.height, photo.width))
    return Face((0, 0, photo.width, photo.height), 1.0, tuple(map(tuple, points.tolist())))


def has_crop_size(photo: LazyPhoto, size: tuple[int, int]) -> bool:
    return (photo.height, photo.width) in (size, (TEMPLATE_SIZE, TEMPLATE_SIZE))


def check_crop(crop: np.ndarray, name: str, detector: Detector) -> None:
    """Refuse a crop whose face lies elsewhere than the template. One with no face is left to the quality checks."""
    height, width = crop.shape[:2]
    if isinstance(detector, UprightDetector):
        # One small look settles nearly every real crop.
        side, face_size = CLOSE
        zoom = face_size / FACE_SHARE / height
        small = resize(crop, max(1, round(width * zoom)), round(height * zoom))
        corner = (side - np.array(small.shape[1::-1])) / 2
        (rows,) = detector.examine([cv2.warpAffine(small, np.c_[np.eye(2), corner], (side, side))], face_size)
        sure = rows[rows[:, SCORE] >= detector.sure_score, SCORE + 1 :]
        if len(sure) and _on_template((sure.mean(0).reshape(5, 2) - corner) / zoom, height, width):
            return
    faces = detector.detect(LazyPhoto(crop))
    if faces and not any(_on_template(np.array(face.landmarks), height, width) for face in faces):
        raise FacekitError(
            f"{name}: is not an aligned crop, since its face is smaller, turned or off centre; "
            "leave out --aligned, or align it with `facekit prepare`"
        )


def _on_template(points: np.ndarray, height: int, width: int) -> bool:
    points = (points - [(width - height) / 2, 0]) * TEMPLATE_SIZE / height
    zoom, tilt = cmath.polar(complex(*similarity_transform(TEMPLATE, points)[:, 0]))
    shift = math.dist(points.mean(0), TEMPLATE.mean(0))
    # A profile's landmarks are narrow, so its height is the better measure.
    tall = math.dist(points[:2].mean(0), points[3:].mean(0)) / math.dist(TEMPLATE[:2].mean(0), TEMPLATE[3:].mean(0))
    leeway = PROFILE_LEEWAY if math.dist(*points[:2]) < 0.65 * tall * math.dist(*TEMPLATE[:2]) else 1
    placed = shift < leeway * MOST_SHIFT and abs(tilt) < leeway * MOST_TILT
    return placed and max(zoom, tall) > MOST_ZOOM**-leeway and zoom < MOST_ZOOM**2
