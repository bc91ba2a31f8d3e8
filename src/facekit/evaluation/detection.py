"""Scoring a detector: average precision by WIDER FACE's rules, and the error of its landmarks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.core.image import LazyPhoto
from facekit.core.parallel import progress
from facekit.core.scenes import Scene, overlaps, read_mat, sides
from facekit.inference.detectors.base import SCORE
from facekit.inference.pipeline import Pipeline

LEVELS = ("easy", "medium", "hard")
# Average precision needs the unsure detections too.
LEAST_SCORE = 0.02
MIN_OVERLAP, THRESHOLDS = 0.5, 1000


def detect_scenes(pipeline: Pipeline, paths: Sequence[str]) -> list[np.ndarray | FacekitError]:
    pipeline = pipeline.sized_for(len(paths))
    detector = pipeline.detector
    results = pipeline.each(lambda path: detector.rows(LazyPhoto(path)), paths)
    return [rows for _, rows in progress(results, "Detecting", len(paths))]


def all_detections(pipeline: Pipeline, scenes: Sequence[Scene]) -> list[np.ndarray]:
    """A photo that cannot be read is an error, since skipping it would change the score."""
    if missing := [scene.path for scene in scenes if not Path(scene.path).is_file()]:
        raise FacekitError(f"{missing[0]}: does not exist, like {len(missing) - 1:,} more of the labelled photos")
    found = []
    for rows in detect_scenes(pipeline, [scene.path for scene in scenes]):
        if isinstance(rows, FacekitError):
            raise rows
        found.append(rows)
    return found


def by_difficulty(scenes: Sequence[Scene], folder: PathLike | None) -> dict[str, Sequence[Scene]]:
    """The scenes with only the faces of each of WIDER's lists counting or, with no lists, as they are."""
    if folder is None:
        return {"all": scenes}
    levels: dict[str, Sequence[Scene]] = {}
    for level in LEVELS:
        path = Path(folder, f"wider_{level}_val.mat")
        listed, kept = read_mat(path, "gt_list"), []
        for scene in scenes:
            boxes, numbers = listed.get("/".join(Path(scene.path).parts[-2:]), (None, None))
            if boxes is None or numbers is None:
                raise FacekitError(f"{path}: does not list {scene.path}; these lists are for the validation photos")
            # The lists number their own boxes, and a label file may hold others.
            counts = np.isin(np.arange(len(boxes)) + 1, numbers)
            kept.append(replace(Scene.of(scene.path, boxes, counts), counts=counts))
        levels[level] = kept
    return levels


def lists_beside(labels: PathLike, scenes: Sequence[Scene]) -> Path | None:
    """The labels' own folder, if it has WIDER's lists and they cover these photos."""
    easy = Path(labels).with_name("wider_easy_val.mat")
    covered = easy.exists() and "/".join(Path(scenes[0].path).parts[-2:]) in read_mat(easy, "gt_list")
    return easy.parent if covered else None


def _matches(rows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """For each detection, the face that it overlaps most, or -1 if that is too little."""
    if not len(rows) or not len(boxes):
        return np.full(len(rows), -1)
    shared = overlaps(rows, boxes)
    return np.where(shared.max(1) >= MIN_OVERLAP, shared.argmax(1), -1)


def average_precision(detections: Sequence[np.ndarray], scenes: Sequence[Scene]) -> float:
    """The area under the envelope of precision against recall, at 1,000 thresholds over the range of the scores."""
    scores, proposals, hits = [], [], []
    for rows, scene in zip(detections, scenes, strict=True):
        rows = rows[np.argsort(-rows[:, SCORE], kind="stable")]
        faces = _matches(rows, scene.boxes)
        counts = np.append(scene.counts, True)[faces]
        first = np.isin(np.arange(len(rows)), np.unique(faces, return_index=True)[1])
        scores.append(rows[:, SCORE].astype(np.float64))
        proposals.append(counts)
        hits.append(counts & first & (faces >= 0))
    score, total = np.concatenate(scores), sum(int(scene.counts.sum()) for scene in scenes)
    if not total or not len(score):
        return 0.0
    scaled = (score - score.min()) / (np.ptp(score) or 1)
    step = (np.ceil((1 - scaled) * THRESHOLDS) - 1).clip(0).astype(int)
    proposed, found = (np.bincount(step, np.concatenate(x), THRESHOLDS).cumsum() for x in (proposals, hits))
    envelope = np.maximum.accumulate((found / np.maximum(proposed, 1))[::-1])[::-1]
    return float(np.diff(found, prepend=0) @ envelope / total)


def best_for_each_face(rows: np.ndarray, scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """The faces that were found, and the surest detection of each."""
    rows = rows[np.argsort(-rows[:, SCORE], kind="stable")]
    faces, first = np.unique(_matches(rows, scene.boxes), return_index=True)
    return faces[faces >= 0], rows[first[faces >= 0]]


def landmark_error(detections: Sequence[np.ndarray], scenes: Sequence[Scene]) -> float | None:
    """The mean distance to the marked points, over the faces found, as a share of the box's size."""
    errors = []
    for rows, scene in zip(detections, scenes, strict=True):
        faces, rows = best_for_each_face(rows, scene)
        faces, rows = faces[scene.counts[faces]], rows[scene.counts[faces]]
        distances = np.linalg.norm((rows[:, SCORE + 1 :] - scene.landmarks[faces]).reshape(-1, 5, 2), axis=2)
        errors.append(distances.mean(1) / np.sqrt(sides(scene.boxes[faces]).prod(1)))
    marked = np.concatenate(errors)
    return float(np.nanmean(marked)) if np.isfinite(marked).any() else None


def score_detections(
    detections: Sequence[np.ndarray], scenes: Sequence[Scene], levels: dict[str, Sequence[Scene]]
) -> dict[str, Any]:
    return {
        "ap": {level: average_precision(detections, faces) for level, faces in levels.items()},
        "landmark_error": landmark_error(detections, scenes),
        "images": len(scenes),
        "faces": sum(int(scene.counts.sum()) for scene in scenes),
    }
