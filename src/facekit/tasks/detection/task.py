"""A detector's side of `train` and `prune`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from facekit.core.errors import FacekitError, check_at_least
from facekit.core.folders import find_files
from facekit.core.image import LazyPhoto
from facekit.core.parallel import ordered_map, usable_cores
from facekit.core.scenes import Scene, read_scenes
from facekit.data.photo_set import report_left_out
from facekit.evaluation.comparison import Comparison
from facekit.evaluation.detection import by_difficulty, lists_beside
from facekit.evaluation.detector_comparison import calibrate_detector, compare_detectors
from facekit.export.to_onnx import to_onnx
from facekit.inference.detectors.single_shot import CELL
from facekit.inference.pipeline import Pipeline
from facekit.network import Network
from facekit.pruning.probe import Probe
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.tasks.base import Request, Splits, Task, Training
from facekit.tasks.detection.families import FAMILIES
from facekit.tasks.detection.module import DetectionModule
from facekit.tasks.detection.probe import batches_of, detector_probe
from facekit.tasks.detection.scene_crops import SceneCrops, collate
from facekit.tasks.detection.teaching import UNSURE, add_landmarks, label_photos
from facekit.training.module import TaskModule

log = logging.getLogger(__name__)

MAX_HELD_OUT, MIN_WINDOWS = 200, 64


class DetectionTask(Task):
    splits: Splits[Sequence[Scene], Sequence[Scene]]

    def __init__(self, network: Network, request: Request) -> None:
        super().__init__(network, request)
        data, scoring, training = request.data, request.scoring, request.training
        if network.card.family not in FAMILIES:
            raise FacekitError(f"detectors of the {network.card.family} family cannot be trained or pruned")
        check_at_least("data.window", data.window, 2 * CELL)
        if data.window % CELL:
            raise FacekitError(f"data.window is {data.window}; it must be a multiple of {CELL}")
        if scoring.pairs or (scoring.images and not scoring.labels):
            raise FacekitError("a detector is scored on marked faces: give eval.labels=FILE, not pairs or a folder")
        if not Path(data.root).is_dir():
            raise FacekitError(f"{data.root}: no such folder")
        given = self._given()
        teacher = training.teacher or (network if training.pretrained else None) if training else network
        self.splits = self._split(self._scenes(teacher, needs_landmarks=training is not None), given)

    def _given(self) -> list[Scene]:
        scoring = self.request.scoring
        scenes = read_scenes(scoring.labels, scoring.images) if scoring.labels else []
        if missing := [scene.path for scene in scenes if not Path(scene.path).is_file()]:
            raise FacekitError(f"{scoring.labels}: {missing[0]} does not exist; is eval.images right?")
        return scenes

    def _scenes(self, teacher: Network | None, needs_landmarks: bool) -> list[Scene]:
        listing, root = self.request.data.list, self.request.data.root
        scenes = _readable(read_scenes(listing, root), listing) if listing else []
        if listing and (not needs_landmarks or any(np.isfinite(scene.landmarks).any() for scene in scenes)):
            return scenes
        if teacher is None:
            lack = f"{listing}: marks no landmarks" if listing else f"{root}: has no labels (data.list=FILE)"
            raise FacekitError(f"{lack}; a trained detector can supply them: add teacher=yunet")
        log.info("Labelling the photos with %s", teacher.card.name)
        # Tiny faces have no landmarks worth learning.
        pipeline = Pipeline(detector=to_onnx(teacher), min_score=UNSURE, quick=bool(listing))
        return add_landmarks(pipeline, scenes) if listing else label_photos(pipeline, find_files([root]))

    def _split(self, scenes: list[Scene], given: list[Scene]) -> Splits[Sequence[Scene], Sequence[Scene]]:
        data = self.request.data
        source = data.list or data.root
        if not any(scene.counts.any() for scene in scenes):
            raise FacekitError(f"{source}: there is no face in its photos")
        count = min(max(round(data.holdout * len(scenes) / 2), 1), MAX_HELD_OUT)
        scenes = [scenes[index] for index in np.random.default_rng(0).permutation(len(scenes))]
        tuning, rest = scenes[:count], scenes[count:]
        final, train = (given, rest) if given else (rest[:count], rest[count:])
        if len(train) < 2:
            raise FacekitError(f"{source}: has too few photos to hold some out for scoring")
        overlap = ""
        if given and (shared := {Path(x.path).resolve() for x in given} & {Path(x.path).resolve() for x in scenes}):
            overlap = f"{len(shared):,} photos are in both {source} and {self.request.scoring.labels}"
            log.warning("%s, which flatters the score", overlap)
        return Splits(train, tuning, final, overlap)

    def _windows(self) -> tuple[SceneCrops, SceneCrops]:
        """Varied windows to learn from, and fixed ones to tune on."""
        data, tuning = self.request.data, self.splits.tuning
        return (
            SceneCrops(self.splits.train, data.window, repeats=data.windows_a_photo),
            SceneCrops(tuning, data.window, augment=False, repeats=max(2, MIN_WINDOWS // len(tuning))),
        )

    def module(self, training: Training) -> DetectionModule:
        log.info("Training on %s photos", f"{len(self.splits.train):,}")
        return DetectionModule(self.network, training.recipe, *self._windows())

    def probe(self, parent: Network, images: int, trained_by: TaskModule | None = None) -> Probe:
        varied, fixed = self._windows()
        batches = batches_of(varied, [(draw % len(varied), draw) for draw in torch.randint(2**62, (images,)).tolist()])
        return detector_probe(
            parent,
            [(parent.inputs(windows), faces) for windows, faces in batches],
            lambda: (parent.inputs(windows) for windows, _ in self.request.loading.endless(varied, collate)),
            fixed,
        )

    def calibrated(self, parent: ModelFile, child: ModelFile, compute: Compute) -> ModelFile:
        return child if child is parent else calibrate_detector(parent, child, self.splits.tuning, compute)

    def compare(self, parent: ModelFile, child: ModelFile, compute: Compute) -> Comparison:
        labels, final = self.request.scoring.labels, self.splits.final
        levels = by_difficulty(final, lists_beside(labels, final) if labels else None)
        return compare_detectors(parent, child, final, levels, compute, not (labels or self.request.data.list))


def _readable(scenes: list[Scene], source: str) -> list[Scene]:
    def trouble(scene: Scene) -> str:
        try:
            # The coarsest decoding still reads the whole file.
            LazyPhoto(scene.path).pixels(0)
        except FacekitError as error:
            return str(error)
        return ""

    reasons = list(ordered_map(trouble, scenes, usable_cores()))
    if all(reasons):
        raise FacekitError(f"{source}: none of its photos is usable; is data.root right? The first is {reasons[0]}")
    report_left_out([reason for reason in reasons if reason])
    return [scene for scene, reason in zip(scenes, reasons, strict=True) if not reason]
