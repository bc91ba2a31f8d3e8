"""A detector's average precision on the turned, small and blurred faces of some scenes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from facekit.core.image import LazyPhoto, read_image
from facekit.core.scenes import Scene, sides
from facekit.evaluation.detection import average_precision, best_for_each_face
from facekit.evaluation.hard_faces import BLUR, LEAST_FACES
from facekit.evaluation.pose import TURNED_NOSE, nose_offset
from facekit.inference.aligned import FACE_SHARE
from facekit.inference.detectors.base import SCORE, Detector, sizes

# Smaller faces are of no use to a recogniser, and their landmarks do not tell their pose.
RECOGNISABLE = 32
MOST_BLURRED = 24


def hard_precisions(
    detectors: Sequence[Detector], found: Sequence[Sequence[np.ndarray]], scenes: Sequence[Scene]
) -> list[dict[str, Any]]:
    """For the parent and the child, as JSON. `found` is what each detected in the scenes."""
    small = [replace(x, counts=x.counts & (sides(x.boxes).min(1) < RECOGNISABLE)) for x in scenes]
    turned = [replace(x, counts=x.counts & _turned(x, rows)) for x, rows in zip(scenes, found[0], strict=True)]
    sample = [scene for scene in scenes if scene.counts.any()]
    sample = sample[:: max(1, len(sample) // MOST_BLURRED)][:MOST_BLURRED]
    in_copies = [[detector.rows(copy) for detector in detectors] for copy in map(_blurred, sample)]
    return [
        {
            "all": _figures(rows, scenes, 0),
            "turned": _figures(rows, turned),
            "small": _figures(rows, small),
            "blurred": _figures([both[index] for both in in_copies], sample),
        }
        for index, rows in enumerate(found)
    ]


def _figures(found: Sequence[np.ndarray], scenes: Sequence[Scene], least: int = LEAST_FACES) -> dict[str, Any] | None:
    faces = sum(int(scene.counts.sum()) for scene in scenes)
    return {"faces": faces, "ap": average_precision(found, scenes)} if faces >= least else None


def _turned(scene: Scene, parents: np.ndarray) -> np.ndarray:
    """By the marked landmarks or, where there are none, by the parent's."""
    landmarks = np.full_like(scene.landmarks, np.nan)
    faces, rows = best_for_each_face(parents, scene)
    landmarks[faces] = rows[:, SCORE + 1 :]
    offsets = nose_offset(np.nan_to_num(np.where(np.isnan(scene.landmarks), landmarks, scene.landmarks)))
    return (offsets >= TURNED_NOSE) & (sides(scene.boxes).min(1) >= RECOGNISABLE)


def _blurred(scene: Scene) -> LazyPhoto:
    """Its median face is blurred as much as a recogniser's crops are."""
    sigma = BLUR / 112 * float(np.median(sizes(scene.boxes[scene.counts]))) / FACE_SHARE
    return LazyPhoto(cv2.GaussianBlur(read_image(scene.path), (0, 0), sigma))
