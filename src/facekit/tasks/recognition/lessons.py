"""A teacher that runs once, before training. On a CPU it would otherwise take most of every step."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import albumentations as A
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from facekit.core.errors import FacekitError
from facekit.core.parallel import progress
from facekit.data.dataset import CropDataset
from facekit.data.photo_set import PhotoSet
from facekit.models.fast_cpu import fast_floats
from facekit.network import Network
from facekit.pruning.probe import evaluating, layer_inputs, unit_embedding
from facekit.tasks.recognition.centres import first_photos
from facekit.tasks.recognition.feature_lessons import feature_lessons

log = logging.getLogger(__name__)

# The features' principal components come from the first chunk of photos, and the teacher's speed from the second.
CHUNK, BATCH = 256, 8
# Once it has seen everyone, the teacher stops at this share of the run's minutes.
TEACHER_SHARE = 1 / 3
# About 600 MB for the `compact` backbone.
MAX_PHOTOS_WITH_FEATURES = 400 * CHUNK


class NumberedCrops(CropDataset):
    """Gives (crop, label, index, whether the crop is mirrored)."""

    def __init__(self, photos: PhotoSet, size: tuple[int, int], augment: str) -> None:
        super().__init__(photos.images, size, photos.labels)
        self._numbered = CropDataset(photos.images, size, augment=augment)
        steps = self._numbered.transform.transforms
        others = [step for step in steps if not isinstance(step, A.HorizontalFlip)]
        self._numbered.transform, self._mirrors = A.Compose(others), len(others) < len(steps)

    def __getitem__(self, draw: Any) -> Any:
        if not isinstance(draw, tuple):
            return super().__getitem__(draw)
        crop, index = self._numbered[draw]
        # A stream of its own, apart from the augmentation's.
        mirrored = self._mirrors and bool(np.random.default_rng([draw[1], 1]).integers(2))
        label = index if self.labels is None else int(self.labels[index])
        return crop[:, ::-1].copy() if mirrored else crop, label, index, mirrored


class Lessons(nn.Module):
    """What a teacher gave for up to `photos_each` plain photos of each person, or for all photos without labels.

    A person's other photos are taught that person's centre, the mean of those embeddings.
    """

    def __init__(
        self, student: Network, teacher: Network, photos: PhotoSet, photos_each: int, feature_weight: float
    ) -> None:
        super().__init__()
        self.teacher, self.photos, self.feature_weight = teacher, photos, feature_weight
        self.features: Any = nn.ModuleList(feature_lessons(student, teacher) if feature_weight else [])
        self._shown = np.arange(len(photos)) if photos.labels is None else first_photos(photos.labels, photos_each)
        # Each photo's row of the tables below, or -1.
        self._rows = torch.full((len(photos),), -1)
        self._embeddings = self.centres = torch.empty(0)
        self._targets: list[Tensor] = []

    @property
    def prepared(self) -> bool:
        return len(self._embeddings) > 0

    @property
    def student_layers(self) -> set[str]:
        return {lesson.student_layer for lesson in self.features}

    @torch.no_grad()
    def prepare(self, minutes: float | None) -> None:
        """Run the teacher. `minutes` is the time of the whole run, of which some must be left to train in."""
        teacher, count, start = self.teacher, len(self._shown), time.monotonic()
        needed = count if self.photos.labels is None else len(first_photos(self.photos.labels, 1))
        log.info("Running %s on up to %s photos", teacher.card.name, f"{count:,}")
        crops = CropDataset(self.photos.images[self._shown], teacher.card.crop_size)
        self._embeddings = torch.empty(count, teacher.embedding_size, dtype=torch.float16)
        for rows in progress(torch.arange(count).split(CHUNK), "Teacher"):
            began = time.monotonic()
            self._learn_from(crops, rows)
            if minutes and rows[0] == CHUNK:
                self._check_time(needed, (time.monotonic() - began) / len(rows), minutes)
            seen = int(rows[-1]) + 1
            if minutes and seen >= needed and time.monotonic() - start > 60 * minutes * TEACHER_SHARE:
                break
        self._shown, self._embeddings = self._shown[:seen], self._embeddings[:seen]
        self._rows[self._shown] = torch.arange(seen)
        if self.photos.labels is not None:
            sums = torch.zeros(len(self.photos.names), self._embeddings.shape[1])
            people = torch.from_numpy(self.photos.labels[self._shown]).long()
            self.centres = functional.normalize(sums.index_add_(0, people, self._embeddings.float()))
        log.info("The teacher took %.0f s for %s photos", time.monotonic() - start, f"{seen:,}")

    def _check_time(self, photos: int, seconds_each: float, minutes: float) -> None:
        if (needed := photos * seconds_each / 60) > minutes:
            raise FacekitError(
                f"{self.photos.source}: {self.teacher.card.name} needs about {needed:.1f} minutes for "
                f"{photos:,} photos, and the run has {minutes:g}; raise minutes, or use fewer photos"
            )

    def _learn_from(self, crops: CropDataset, rows: Tensor) -> None:
        teacher, kept = self.teacher, min(len(crops), MAX_PHOTOS_WITH_FEATURES)
        lessons, inside = self.features if rows[0] < kept else (), []
        with evaluating(teacher.module), layer_inputs(teacher.module, {x.teacher_layer for x in lessons}) as read:
            for batch in rows.split(BATCH):
                inputs = teacher.inputs(crops.batch(batch.tolist())[0])
                with fast_floats(inputs.device):
                    outputs = teacher.module(inputs)
                self._embeddings[batch] = unit_embedding(outputs).cpu().half()
                inside.append(dict(read))
        for number, lesson in enumerate(lessons):
            maps = [batch[lesson.teacher_layer] for batch in inside]
            if rows[0] == 0:
                lesson.fit(torch.cat(maps))
            targets = torch.cat([*map(lesson.targets, maps)])
            if rows[0] == 0:
                self._targets.append(targets.new_zeros(kept, *targets.shape[1:]))
            self._targets[number][rows] = targets

    def embeddings(self, labels: Tensor, indices: Tensor) -> Tensor:
        rows = self._rows[indices.cpu()]
        taught = self._embeddings[rows].float()
        if self.photos.labels is not None:
            taught = taught.where(rows[:, None] >= 0, self.centres[labels.cpu()])
        return taught.to(labels.device)

    def feature_loss(self, read: Mapping[str, Tensor], indices: Tensor, mirrored: Tensor) -> Tensor:
        """The mean over the stages, and over those photos of the batch whose features are known."""
        rows = self._rows[indices.cpu()]
        known = (rows >= 0) & (rows < len(self._targets[0]))
        errors = [
            lesson(read[lesson.student_layer], targets[rows * known].to(indices.device), mirrored)
            for lesson, targets in zip(self.features, self._targets, strict=True)
        ]
        # The others count as zero, since DDP wants a gradient for every weight in every step.
        weights = (known / known.sum().clamp(min=1)).to(indices.device)
        return self.feature_weight * (torch.stack(errors).mean(0) * weights).sum()
