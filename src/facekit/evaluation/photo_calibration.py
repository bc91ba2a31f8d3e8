"""Calibrating a recogniser on photos of known people."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from facekit.core.calibration import Calibration, Usual
from facekit.core.errors import CalibrationError, FacekitError, NoFaceError
from facekit.core.image import name_of
from facekit.core.parallel import progress
from facekit.evaluation.calibration import MAX_PHOTOS, calibrate_embeddings, rate_for
from facekit.evaluation.degrading import degraded
from facekit.evaluation.impostors import spread_over_people
from facekit.evaluation.subjects import CropSource
from facekit.inference.embedder import Embedder
from facekit.inference.quality import picture_doubts, with_doubts

# Of this many people, every second also gets a degraded copy.
MOST_COPIED = 2800
_CAUSES = (
    "the folders may be days or groups and not people, the model's colour order or scaling may be wrong, "
    "or the model may be too weak"
)


@dataclass(frozen=True)
class Sample:
    """The photos whose faces can be judged, by one model."""

    # Places among the photos that were given.
    places: np.ndarray
    embeddings: np.ndarray
    usual: Usual
    # Embeddings of degraded copies, and places among `embeddings`.
    degraded: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, embedder: Embedder, crops: CropSource, images: Sequence[Any], copied: Sequence[int] = ()) -> "Sample":
        turns, worker = {place: turn for turn, place in enumerate(copied)}, embedder.for_workers()

        def work(place: int) -> tuple[np.ndarray, np.ndarray]:
            face, crop = crops.subject(images[place])
            if problem := with_doubts(face, picture_doubts(crop, face.size)).problem:
                raise NoFaceError(f"{name_of(images[place])}: {problem}")
            return worker.embed_with_lengths(
                np.stack([crop, degraded(crop, turns[place])] if place in turns else [crop])
            )

        results = crops.each(work, range(len(images)))
        found = {place: x for place, x in progress(results, "Embedding", len(images)) if x is not None}
        if not found:
            raise CalibrationError(f"{name_of(images[0])}: has no face that can be judged, and nor has any other photo")
        rows, lengths = (np.stack([x[part][0] for x in found.values()]) for part in (0, 1))
        low, likeness = np.quantile(rows @ embedder.judge.direction, [0.16, 0.5]).tolist()
        copies = {index: x[1] for index, (x, _) in enumerate(found.values()) if len(x) > 1}
        spoilt = np.array(list(copies.values()), np.float32).reshape(-1, rows.shape[1]), np.array(list(copies), int)
        usual = Usual(max(float(np.median(lengths)), 1e-12), likeness, likeness - low)
        return cls(np.array(list(found)), rows, usual, spoilt)


@dataclass(frozen=True)
class PhotoCalibration:
    calibration: Calibration
    # The share of same-person pairs that the threshold accepts. None with one photo a person.
    tar: float | None
    label_errors: list[str]
    # Photos with no face, or none that can be judged.
    left_out: int


def to_copy(labels: np.ndarray) -> list[int]:
    return np.unique(labels, return_index=True)[1][:MOST_COPIED:2].tolist()


def calibrate_on_photos(
    embedder: Embedder,
    crops: CropSource,
    images: Sequence[Any],
    people: Sequence[str],
    far: float | None,
    source: object,
) -> PhotoCalibration:
    everyone = np.unique(people, return_inverse=True)[1]
    try:
        # Before the work, and again after it for the people who are left.
        rate_for(everyone.max() + 1, far)
    except FacekitError as error:
        raise FacekitError(f"{source}: {error}") from error
    chosen = spread_over_people(everyone, MAX_PHOTOS)
    sample = Sample.of(embedder, crops, [images[x] for x in chosen], to_copy(everyone[chosen]))
    kept = chosen[sample.places]
    try:
        found = calibrate_embeddings(sample.embeddings, everyone[kept].tolist(), far, degraded=sample.degraded)
    except FacekitError as error:
        unusable = f" ({len(chosen) - len(kept):,} photos have no face that can be judged)" * (len(kept) < len(chosen))
        raise FacekitError(f"{source}: {error}{unusable}") from error
    calibration, genuine = replace(found.calibration, usual=sample.usual), _genuine(sample.embeddings, everyone[kept])
    confused = {everyone[kept[photo]] for error in found.label_errors for photo in error.photos}
    if trouble := _implausible(calibration, genuine, len(confused)):
        raise FacekitError(f"{source}: {trouble}, so nothing was stored: {_CAUSES}")
    names, owners = [name_of(images[x]) for x in kept], [people[x] for x in kept]
    tar = float(np.mean(genuine >= calibration.threshold)) if len(genuine) else None
    return PhotoCalibration(
        calibration, tar, [x.describe(names, owners) for x in found.label_errors], len(chosen) - len(kept)
    )


def _genuine(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The scores of each photo with the next few of its person."""
    order = np.argsort(labels, kind="stable")
    pairs = [(order[:-gap], order[gap:]) for gap in range(1, 10)]
    return np.concatenate([(embeddings[a] * embeddings[b]).sum(1)[labels[a] == labels[b]] for a, b in pairs])


def _implausible(calibration: Calibration, genuine: np.ndarray, confused: int) -> str | None:
    common = calibration.threshold_at(0.1)[0]
    # Even a weak recogniser accepts most same-person pairs where it accepts a tenth of the others.
    separated = float(np.mean(genuine >= common)) if len(genuine) >= 10 else None
    if separated is not None and separated < 0.6:
        return "photos in one folder are hardly more alike than photos in different ones"
    if common > 0.6 and (separated or 0) < 0.9:
        return "photos in different folders are much alike"
    if confused > max(6, calibration.people / 3):
        return f"{confused:,} of {calibration.people:,} folders share a person with another"
    return None
