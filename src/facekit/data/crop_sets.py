"""From what a user points at to usable crops, with people set aside for scoring. No torch."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.image import LazyPhoto, crop_of
from facekit.core.parallel import ordered_map, progress, usable_cores
from facekit.data.image_table import ImageTable
from facekit.data.photo_set import PhotoSet, report_left_out
from facekit.evaluation.protocols import FOLDS, PairSet, Unseen, from_people
from facekit.inference.aligned import has_crop_size
from facekit.inference.cropping import Chooser, align_all
from facekit.inference.pipeline import Pipeline
from facekit.inference.prominence import dominant, most_prominent

log = logging.getLogger(__name__)

ALWAYS_CHECKED, SAMPLE = 20_000, 1000


@dataclass(frozen=True)
class Cropper:
    size: tuple[int, int]
    # Where crops of raw photos go.
    folder: Path
    pipeline: Callable[[], Pipeline]
    # None: files that have a crop's size are crops, and the others are aligned first.
    aligned: bool | None = None

    def crops(self, images: ImageTable, choose: Chooser) -> list[str | FacekitError | None]:
        """For each image, None if it is a crop, the path of the crop made from it, or why it has none."""
        results: list[str | FacekitError | None] = list(self._inspect_all(images))
        if raw := [index for index, result in enumerate(results) if isinstance(result, str)]:
            log.info("Aligning %s photos; `facekit prepare` would do it once for all runs", f"{len(raw):,}")
            folder = Path(tempfile.mkdtemp(dir=self.folder))
            targets = {images[index]: folder / f"{index}.jpg" for index in raw}
            rejects = align_all(self.pipeline(), list(targets.items()), self.size, choose)
            for index in raw:
                file = images[index]
                results[index] = FacekitError(rejects[file]) if file in rejects else str(targets[file])
        return results

    def _inspect_all(self, images: ImageTable) -> list[str | FacekitError | None]:
        chunks = [images[start : start + 256] for start in range(0, len(images), 256)]
        checked = ordered_map(
            lambda chunk: [self._inspect(chunk, x) for x in range(len(chunk))], chunks, usable_cores()
        )
        return [result for chunk in progress(checked, "Checking photos", len(chunks)) for result in chunk]

    def _inspect(self, images: ImageTable, index: int) -> str | FacekitError | None:
        """None for a crop, and the path of a raw photo."""
        try:
            source = images[index]
            photo = LazyPhoto(source, images.name(index))
            is_crop = has_crop_size(photo, self.size) if self.aligned is None else self.aligned
            # Records hold crops, and so does our own folder.
            if isinstance(source, str) and not (is_crop or source.startswith(str(self.folder))):
                return source
            crop_of(photo, self.size)
            return None
        except FacekitError as error:
            return FacekitError(str(error))

    def usable(self, photos: PhotoSet) -> PhotoSet:
        """A large set whose sample is all crops is taken on trust, since reading it twice would cost an epoch."""
        if len(photos) > ALWAYS_CHECKED:
            sample = self._inspect_all(photos.images[:: len(photos) // SAMPLE])
            if 2 * sample.count(None) > len(sample) and not any(isinstance(result, str) for result in sample):
                return photos
        return self._checked(photos)

    def _checked(self, photos: PhotoSet) -> PhotoSet:
        results = self.crops(photos.images, dominant)
        reasons = [str(result) for result in results if isinstance(result, FacekitError)]
        if len(reasons) == len(results):
            raise FacekitError(
                f"{photos.source}: none of its {len(results)} photos is usable; the first is {reasons[0]}"
            )
        report_left_out(reasons)
        if any(isinstance(result, str) for result in results):
            paths = [x if isinstance(x, str) else path for x, path in zip(results, photos.images, strict=True)]
            photos = replace(photos, images=ImageTable.of_paths(paths))
        return photos.only(np.array([not isinstance(result, FacekitError) for result in results]))

    def protocol(self, protocol: PairSet) -> PairSet:
        """A user's own pairs or folder, as crops. Here a missing face is an error, since a pair may not be skipped."""
        if protocol.aligned:
            return protocol
        results = self.crops(ImageTable.of_paths(protocol.images), most_prominent)
        for result in results:
            if isinstance(result, FacekitError):
                raise result
        return replace(protocol, images=[crop or path for crop, path in zip(results, protocol.images, strict=True)])

    def unseen(self, photos: PhotoSet) -> Unseen:
        # Training skips a bad photo when it meets one; scoring must know beforehand.
        photos = self._checked(photos)
        images, people = list(photos.images), photos.people
        if people and sum(count * (count - 1) for count in Counter(people).values()) >= FOLDS:
            return from_people(photos.source, images, people)
        return images

    def set_aside(self, photos: PhotoSet, share: float, scoring: PairSet | None) -> tuple[PhotoSet, Unseen, Unseen]:
        """Photos to learn from, others to tune and calibrate on, and yet others that only the final report sees."""
        if scoring:
            rest, tuning = photos.hold_out(share / 2)
            return rest, self.unseen(tuning), scoring
        rest, held = photos.hold_out(share, least=4)
        tuning, final = held.hold_out(0.5)
        return rest, self.unseen(tuning), self.unseen(final)
