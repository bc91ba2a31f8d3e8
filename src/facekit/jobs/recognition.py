"""A recogniser's side of `train` and `prune`."""

import functools
import logging
import os
from pathlib import Path

import torch
from omegaconf import DictConfig

from facekit.core.errors import FacekitError, check_at_least, check_choice, check_share
from facekit.data.augmentation import PRESETS
from facekit.data.crop_sets import Cropper
from facekit.data.dataset import CropDataset
from facekit.data.photo_set import PhotoSet, record_file
from facekit.evaluation.comparison import Comparison, compare
from facekit.evaluation.inheritance import calibrate_child
from facekit.evaluation.protocols import PairSet, Unseen
from facekit.export.mtcnn import export_mtcnn
from facekit.inference.pipeline import Pipeline
from facekit.jobs import settings
from facekit.network import Network
from facekit.pruning.probe import Probe
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.tasks.recognition.module import RecognitionModule
from facekit.tasks.recognition.probe import BATCH, recognition_probe
from facekit.training.module import Recipe

log = logging.getLogger(__name__)


class RecognitionTask:
    # People to validate and calibrate on, and people for the report.
    tuning: Unseen
    final: Unseen

    def __init__(self, config: DictConfig, network: Network, scratch: Path) -> None:
        check_share("data.holdout", config.data.holdout)
        check_choice("data.augment", config.data.augment, tuple(PRESETS))
        if config.eval.labels:
            raise FacekitError("eval.labels is for detectors; score a recogniser with eval.pairs or eval.images")
        self.config, self.network, self.size = config, network, network.card.crop_size
        photos = PhotoSet.find(str(config.data.root), config.data.list)
        self.photos = photos if config.data.labelled else photos.unlabelled()
        self.cropper = Cropper(self.size, scratch, functools.cache(self._aligner), config.data.aligned)

    def _aligner(self) -> Pipeline:
        return Pipeline(detector=self.config.data.detector or os.environ.get("FACEKIT_DETECTOR") or export_mtcnn())

    def _split(self, apart: bool) -> PhotoSet:
        """A cut is tuned on the validation people, so with `apart` the report gets yet others."""
        scoring, share = self.config.eval, self.config.data.holdout
        given = (
            self.cropper.protocol(scoring.pairs, scoring.images, self.photos)
            if scoring.pairs or scoring.images
            else None
        )
        photos = self.cropper.usable(self.photos)
        if apart:
            photos, self.tuning, self.final = self.cropper.set_aside(photos, share, given)
        elif given:
            self.tuning = self.final = given
        else:
            photos, held = photos.hold_out(share)
            self.tuning = self.final = self.cropper.unseen(held)
        return photos

    def module(self, recipe: Recipe, teacher: Network | None, cutting: bool) -> RecognitionModule:
        config = self.config
        check_at_least("teacher_weight", config.teacher_weight, 0.0)
        if not teacher and not (config.head and self.photos.names):
            raise FacekitError(
                f"{self.photos.source}: training needs a head and a folder for each person, or a list that names "
                "them; with teacher=MODEL it needs neither"
            )
        photos = self._split(apart=cutting)
        if not teacher and not isinstance(self.tuning, PairSet):
            raise FacekitError(f"{photos.source}: the held-out people have too few photos; raise data.holdout")
        dimension = self.network.embedding_size
        if teacher and teacher.embedding_size != dimension:
            raise FacekitError(f"{config.teacher}: gives {teacher.embedding_size} values, and its student {dimension}")
        log.info("Training on %s photos of %s people", f"{len(photos):,}", f"{len(photos.names):,}")
        labelled = bool(config.head and photos.names)
        return RecognitionModule(
            self.network,
            recipe,
            settings.build(config.head, classes=len(photos.names), embedding_size=dimension) if labelled else None,
            CropDataset(photos.images, self.size, photos.labels, config.data.augment),
            photos.names if labelled else (),
            self.tuning,
            {Path(path).stem: self.cropper.protocol(path, None, photos) for path in self._other_sets()},
            teacher,
            config.teacher_weight,
            trained=bool(config.model),
        )

    def _other_sets(self) -> list[str]:
        if self.config.also_score is not None:
            return list(self.config.also_score)
        # InsightFace ships its verification sets beside train.rec.
        records = record_file(str(self.config.data.root))
        return sorted(map(str, records.parent.glob("*.bin"))) if records else []

    def probe(self) -> Probe:
        config, parent, crops = self.config, self.network, self._split(apart=True).images
        chosen = torch.randperm(len(crops))[: config.calibration_images].split(BATCH)
        plain, varied = CropDataset(crops, self.size), CropDataset(crops, self.size, augment=config.data.augment)
        batches = [(parent.inputs(plain.batch(indices.tolist())[0]), None) for indices in chosen]
        return recognition_probe(
            parent, batches, lambda: map(parent.inputs, varied.endless(config.batch_size)), self.tuning
        )

    def calibrated(self, parent: ModelFile, child: ModelFile, compute: Compute) -> ModelFile:
        return calibrate_child(parent, child, self.tuning, compute)

    def compare(self, parent: ModelFile, child: ModelFile, compute: Compute) -> Comparison:
        return compare(parent, child, self.final, compute)
