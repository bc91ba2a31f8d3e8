"""A detector's side of `train` and `prune`."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from facekit.core.errors import FacekitError, check_at_least, check_share
from facekit.core.folders import find_files
from facekit.core.image import LazyPhoto
from facekit.core.parallel import ordered_map, usable_cores
from facekit.core.scenes import Scene, read_scenes
from facekit.data.loaders import Loading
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
from facekit.tasks.detection.module import DetectionModule
from facekit.tasks.detection.probe import batches_of, detector_probe
from facekit.tasks.detection.scene_crops import SceneCrops, collate
from facekit.tasks.detection.teaching import UNSURE, add_landmarks, label_photos
from facekit.training.module import Recipe

log = logging.getLogger(__name__)

MAX_HELD_OUT, MIN_WINDOWS = 200, 64


class DetectionTask:
    tuning: Sequence[Scene]
    final: Sequence[Scene]

    def __init__(self, config: DictConfig, network: Network, scratch: Path) -> None:
        check_share("data.holdout", config.data.holdout)
        check_at_least("data.window", config.data.window, 2 * CELL)
        if config.data.window % CELL:
            raise FacekitError(f"data.window is {config.data.window}; it must be a multiple of {CELL}")
        if config.eval.pairs or (config.eval.images and not config.eval.labels):
            raise FacekitError("a detector is scored on marked faces: give eval.labels=FILE, not pairs or a folder")
        self.config, self.network, self.root = config, network, str(config.data.root)
        if not Path(self.root).is_dir():
            raise FacekitError(f"{self.root}: no such folder")

    def _scenes(self, teacher: Network | None, needs_landmarks: bool) -> list[Scene]:
        listing = self.config.data.list
        scenes = _readable(read_scenes(listing, self.root), listing) if listing else []
        if listing and (not needs_landmarks or any(np.isfinite(scene.landmarks).any() for scene in scenes)):
            return scenes
        if teacher is None:
            lack = f"{listing}: marks no landmarks" if listing else f"{self.root}: has no labels (data.list=FILE)"
            raise FacekitError(f"{lack}; a trained detector can supply them: add teacher=yunet")
        log.info("Labelling the photos with %s", teacher.card.name)
        # Tiny faces have no landmarks worth learning.
        pipeline = Pipeline(detector=to_onnx(teacher), min_score=UNSURE, quick=bool(listing))
        return add_landmarks(pipeline, scenes) if listing else label_photos(pipeline, find_files([self.root]))

    def _split(self, scenes: list[Scene]) -> tuple[SceneCrops, SceneCrops]:
        """Windows to learn from, and to tune on. Yet other photos are kept for the report."""
        config, scoring = self.config, self.config.eval
        source = config.data.list or self.root
        if not any(scene.counts.any() for scene in scenes):
            raise FacekitError(f"{source}: there is no face in its photos")
        count = min(max(round(config.data.holdout * len(scenes) / 2), 1), MAX_HELD_OUT)
        scenes = [scenes[index] for index in np.random.default_rng(0).permutation(len(scenes))]
        self.tuning, scenes = scenes[:count], scenes[count:]
        if scoring.labels:
            self.final = read_scenes(scoring.labels, scoring.images)
            if missing := [scene.path for scene in self.final if not Path(scene.path).is_file()]:
                raise FacekitError(f"{scoring.labels}: {missing[0]} does not exist; is eval.images right?")
            if shared := {Path(x.path).resolve() for x in self.final} & {Path(x.path).resolve() for x in scenes}:
                log.warning(
                    "%s photos are in both %s and %s, which flatters the score", len(shared), source, scoring.labels
                )
        else:
            self.final, scenes = scenes[:count], scenes[count:]
        if len(scenes) < 2:
            raise FacekitError(f"{source}: has too few photos to hold some out for scoring")
        side = config.data.window
        fixed = SceneCrops(self.tuning, side, augment=False, repeats=max(2, MIN_WINDOWS // count))
        return SceneCrops(scenes, side, repeats=config.data.windows_a_photo), fixed

    def module(self, recipe: Recipe, teacher: Network | None, cutting: bool) -> DetectionModule:
        teacher = teacher or (self.network if self.config.model else None)
        training, validation = self._split(self._scenes(teacher, needs_landmarks=True))
        log.info("Training on %s photos", f"{len(training.scenes):,}")
        return DetectionModule(self.network, recipe, training, validation)

    def probe(self) -> Probe:
        config, parent = self.config, self.network
        training, validation = self._split(self._scenes(parent, needs_landmarks=False))
        draws = torch.randint(2**62, (config.calibration_images,)).tolist()
        batches = batches_of(training, [(draw % len(training), draw) for draw in draws])

        def stream() -> Iterator[Tensor]:
            loading = Loading(config.batch_size, seed=int(torch.randint(2**62, ())))
            loader = loading.training(training, 0, 0, 1, collate)
            return (parent.inputs(windows) for _ in itertools.count() for windows, _ in loader)

        return detector_probe(parent, [(parent.inputs(x), faces) for x, faces in batches], stream, validation)

    def calibrated(self, parent: ModelFile, child: ModelFile, compute: Compute) -> ModelFile:
        return child if child is parent else calibrate_detector(parent, child, self.tuning, compute)

    def compare(self, parent: ModelFile, child: ModelFile, compute: Compute) -> Comparison:
        labels = self.config.eval.labels
        levels = by_difficulty(self.final, labels and lists_beside(labels, self.final))
        return compare_detectors(parent, child, self.final, levels, compute, not (labels or self.config.data.list))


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
