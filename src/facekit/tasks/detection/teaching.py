"""Labels from a trained detector, where a set lacks them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.scenes import Scene
from facekit.data.photo_set import report_left_out
from facekit.evaluation.detection import best_for_each_face, detect_scenes
from facekit.inference.detectors.base import SCORE
from facekit.inference.pipeline import Pipeline

# From this score, a detection may be a face: it is not taught as background, and its landmarks serve a marked box.
UNSURE = 0.3


def label_photos(teacher: Pipeline, paths: Sequence[str]) -> list[Scene]:
    found = detect_scenes(teacher, paths)
    report_left_out([str(rows) for rows in found if isinstance(rows, FacekitError)])
    return [
        Scene.of(path, rows[:, :4], rows[:, SCORE] >= teacher.detector.default_score, rows[:, SCORE + 1 :])
        for path, rows in zip(paths, found, strict=True)
        if not isinstance(rows, FacekitError)
    ]


def add_landmarks(teacher: Pipeline, scenes: Sequence[Scene]) -> list[Scene]:
    taught = []
    for scene, rows in zip(scenes, detect_scenes(teacher, [scene.path for scene in scenes]), strict=True):
        landmarks = scene.landmarks.copy()
        if not isinstance(rows, FacekitError):
            faces, rows = best_for_each_face(rows, scene)
            landmarks[faces] = np.where(np.isnan(landmarks[faces]), rows[:, SCORE + 1 :], landmarks[faces])
        taught.append(replace(scene, landmarks=landmarks))
    return taught
