"""From what a user points at to usable crops, with people set aside for scoring. No torch."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from facekit.core.alignment import TEMPLATE_SIZE
from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.core.image import Photo, crop_of
from facekit.core.parallel import ordered_map, progress, usable_cores
from facekit.data.photos import Photos, report_left_out
from facekit.evaluation.protocols import FOLDS, Protocol, from_people, read_protocol
from facekit.inference.pipeline import Pipeline
from facekit.inference.subject import dominant, most_prominent
from facekit.jobs.prepare import Chooser, align_all

log = logging.getLogger(__name__)

# Labelled pairs, or bare crops.
Unseen = Protocol | list[str]


@dataclass(frozen=True)
class Cropper:
    size: tuple[int, int]
    # Where crops of raw photos go.
    folder: Path
    pipeline: Callable[[], Pipeline]
    # None: files that have a crop's size are crops, and the others are aligned first.
    aligned: bool | None = None

    def crops(self, files: list[str], choose: Chooser) -> list[str | FacekitError]:
        """Each file's crop, or why it has none."""
        chunks = [files[start : start + 256] for start in range(0, len(files), 256)]
        checked = ordered_map(lambda chunk: [self._inspect(file) for file in chunk], chunks, usable_cores())
        results = [result for chunk in progress(checked, "Checking photos", len(chunks)) for result in chunk]
        raw = [index for index, result in enumerate(results) if result is None]
        if raw:
            log.info("Aligning %s photos; `facekit prepare` would do it once for all runs", f"{len(raw):,}")
            targets = {
                files[i]: self.folder / f"{hashlib.sha256(os.fsencode(files[i])).hexdigest()[:24]}.jpg" for i in raw
            }
            rejects = align_all(self.pipeline(), list(targets.items()), self.size, choose)
            for index in raw:
                file = files[index]
                results[index] = FacekitError(rejects[file]) if file in rejects else str(targets[file])
        return [result for result in results if result is not None]

    def _inspect(self, file: str) -> str | FacekitError | None:
        try:
            photo = Photo(file)
            has_crop_size = (photo.height, photo.width) in (self.size, (TEMPLATE_SIZE, TEMPLATE_SIZE))
            if not (has_crop_size if self.aligned is None else self.aligned):
                return None
            crop_of(photo, self.size)
            return file
        except FacekitError as error:
            return FacekitError(str(error))

    def usable(self, photos: Photos) -> Photos:
        results = self.crops(photos.files, dominant)
        reasons = [str(result) for result in results if isinstance(result, FacekitError)]
        if len(reasons) == len(results):
            raise FacekitError(
                f"{photos.source}: none of its {len(results)} photos is usable; the first is {reasons[0]}"
            )
        report_left_out(reasons)
        return replace(photos, files=list(map(str, results))).only([isinstance(result, str) for result in results])

    def protocol(self, pairs: PathLike | None, images: PathLike | None, trained_on: Photos) -> Protocol:
        """A user's own pairs or folder. Here a missing face is an error, since a pair may not be skipped."""
        protocol = read_protocol(pairs, images)
        if shared := sorted(set(protocol.people or ()) & set(trained_on.people or ())):
            log.warning(
                "%s people are in both %s and %s (%s first), which flatters the accuracy",
                len(shared),
                trained_on.source,
                protocol.source,
                shared[0],
            )
        if protocol.aligned:
            return protocol
        results = self.crops(protocol.images, most_prominent)
        for result in results:
            if isinstance(result, FacekitError):
                raise result
        return replace(protocol, images=results)


def as_unseen(photos: Photos) -> Unseen:
    if photos.people and sum(count * (count - 1) for count in Counter(photos.people).values()) >= FOLDS:
        return from_people(photos.source, photos.files, photos.people)
    return photos.files


def set_aside(photos: Photos, share: float, scoring: Protocol | None) -> tuple[Photos, Unseen, Unseen]:
    """Photos to learn from, others to tune and calibrate on, and yet others that only the final report sees."""
    if scoring:
        rest, tuning = photos.hold_out(share / 2)
        return rest, as_unseen(tuning), scoring
    rest, held = photos.hold_out(share, least=4)
    tuning, final = held.hold_out(0.5)
    return rest, as_unseen(tuning), as_unseen(final)
