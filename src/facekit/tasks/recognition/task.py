"""A recogniser's side of `train` and `prune`."""

import functools
import logging
from pathlib import Path

import torch

from facekit.core.errors import FacekitError, check_choice
from facekit.data.augmentation import PRESETS
from facekit.data.crop_sets import Cropper
from facekit.data.dataset import CropDataset
from facekit.data.overlap import Overlap
from facekit.data.photo_set import PhotoSet, record_file
from facekit.data.turned_crops import TurnedCrops
from facekit.evaluation.comparison import Comparison, compare
from facekit.evaluation.inheritance import calibrate_child
from facekit.evaluation.protocols import PairSet, Unseen, images_of, read_protocol
from facekit.export.mtcnn import export_mtcnn
from facekit.inference.pipeline import Pipeline
from facekit.models.heads.teacher_centres import TeacherCentres
from facekit.network import Network
from facekit.pruning.probe import Probe
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile, named_detector
from facekit.tasks.base import Request, Splits, Task, Training
from facekit.tasks.recognition.lessons import Lessons, NumberedCrops
from facekit.tasks.recognition.module import RecognitionModule
from facekit.tasks.recognition.probe import BATCH, recognition_probe
from facekit.tasks.recognition.stand_in_head import StandInHead
from facekit.training.module import TaskModule

log = logging.getLogger(__name__)


class RecognitionTask(Task):
    splits: Splits[PhotoSet, Unseen]

    def __init__(self, network: Network, request: Request) -> None:
        super().__init__(network, request)
        data = request.data
        check_choice("data.augment", data.augment, tuple(PRESETS))
        if request.scoring.labels:
            raise FacekitError("eval.labels is for detectors; score a recogniser with eval.pairs or eval.images")
        photos = PhotoSet.find(data.root, data.list)
        photos = photos if data.labelled else photos.unlabelled()
        if request.training:
            self._check(request.training, photos)
        self.size = network.card.crop_size
        self.cropper = Cropper(self.size, request.scratch, functools.cache(self._aligner), data.aligned)
        self.splits = self._split(photos)

    def _check(self, training: Training, photos: PhotoSet) -> None:
        teacher = training.teacher
        if not teacher and not (training.make_head and photos.names):
            raise FacekitError(
                f"{photos.source}: training needs a head and a folder for each person, or a list that names "
                "them; with teacher=MODEL it needs neither"
            )
        if teacher and teacher.embedding_size != self.network.embedding_size:
            raise FacekitError(
                f"the teacher {teacher.card.name} gives {teacher.embedding_size} values, "
                f"and its student {self.network.embedding_size}"
            )
        if training.make_head:
            # Its settings are checked before hours of aligning.
            with torch.random.fork_rng([]):
                head = training.make_head(classes=2, embedding_size=2)
            if isinstance(head, TeacherCentres) and not teacher:
                raise FacekitError("head=adadistill takes its class centres from a teacher; add teacher=MODEL")

    def _aligner(self) -> Pipeline:
        return Pipeline(detector=named_detector(self.request.data.detector) or export_mtcnn())

    def _split(self, found: PhotoSet) -> Splits[PhotoSet, Unseen]:
        scoring, share, cropper = self.request.scoring, self.request.data.holdout, self.cropper
        given, overlap = self._scored(scoring.pairs, scoring.images, found) if scoring.given else (None, Overlap())
        photos = cropper.usable(found)
        if self.request.cutting:
            return Splits(*cropper.set_aside(photos, share, given), str(overlap))
        if given and overlap:
            # A threshold that was measured on people from training would accept too many strangers.
            rest = overlap.rest_of(given)
            return Splits(photos, cropper.unseen(rest) if rest else [], given, str(overlap))
        if given:
            return Splits(photos, given, given)
        photos, held = photos.hold_out(share)
        return Splits(photos, unseen := cropper.unseen(held), unseen)

    def _scored(self, pairs: str | None, images: str | None, trained_on: PhotoSet) -> tuple[PairSet, Overlap]:
        protocol = read_protocol(pairs, images)
        if overlap := Overlap.between(trained_on, protocol):
            log.warning("%s, which flatters the accuracy", overlap)
        return self.cropper.protocol(protocol), overlap

    def module(self, training: Training) -> RecognitionModule:
        photos, tuning, final = self.splits.train, self.splits.tuning, self.splits.final
        validation = tuning if self.request.cutting else final
        if not training.teacher and not isinstance(validation, PairSet):
            raise FacekitError(f"{photos.source}: the held-out people have too few photos; raise data.holdout")
        log.info("Training on %s photos of %s people", f"{len(photos):,}", f"{len(photos.names):,}")
        make_head = training.make_head if photos.names else None
        augment, lessons = self.request.data.augment, None
        if training.teacher and training.teacher_photos:
            lessons = Lessons(
                self.network, training.teacher, photos, training.teacher_photos, training.teacher_features
            )
        return RecognitionModule(
            self.network,
            training.recipe,
            make_head(classes=len(photos.names), embedding_size=self.network.embedding_size) if make_head else None,
            NumberedCrops(photos, self.size, augment)
            if lessons
            else CropDataset(photos.images, self.size, photos.labels, augment),
            photos.names if make_head else (),
            validation,
            {Path(path).stem: self._scored(path, None, photos)[0] for path in self._other_sets(training)},
            training.teacher,
            training.teacher_weight,
            pretrained=training.pretrained,
            # A child's threshold follows its parent's, which only `calibrated` knows.
            calibrate_on=tuning if isinstance(tuning, PairSet) and not training.pretrained else None,
            lessons=lessons,
        )

    def _other_sets(self, training: Training) -> list[str]:
        if training.also_score is not None:
            return list(training.also_score)
        # InsightFace ships its verification sets beside train.rec.
        records = record_file(self.request.data.root)
        return sorted(map(str, records.parent.glob("*.bin"))) if records else []

    def probe(self, parent: Network, images: int, trained_by: TaskModule | None = None) -> Probe:
        photos = self.splits.train
        # Calibration too, or the channels that only hard faces use would look idle.
        varied = CropDataset(photos.images, self.size, photos.labels, self.request.data.augment)
        chosen = torch.randperm(len(photos))[:images]
        batches = (varied.batch(indices.tolist()) for indices in chosen.split(BATCH))
        recovering = TurnedCrops(photos.images, self.size, self.request.data.augment)
        trained_head = trained_by.head if isinstance(trained_by, RecognitionModule) else None
        return recognition_probe(
            parent,
            [(parent.inputs(crops), labels) for crops, labels in batches],
            lambda: (parent.inputs(crops) for crops, _ in self.request.loading.endless(recovering)),
            self.splits.tuning,
            trained_head or StandInHead.if_labelled(parent, photos, chosen.numpy()),
        )

    def calibrated(self, parent: ModelFile, child: ModelFile, compute: Compute) -> ModelFile:
        return calibrate_child(parent, child, self.splits.tuning, compute) if images_of(self.splits.tuning) else child

    def compare(self, parent: ModelFile, child: ModelFile, compute: Compute) -> Comparison:
        return compare(parent, child, self.splits.final, compute)
