"""From photos to faces, embeddings and decisions."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np

from facekit.core.calibration import MAX_THRESHOLD, caution
from facekit.core.card import DETECTION
from facekit.core.errors import FacekitError, NoFaceError
from facekit.core.face import Face
from facekit.core.folders import MEDIA_SUFFIXES, find_files
from facekit.core.image import ImageSource, LazyPhoto, crop_of, name_of
from facekit.core.parallel import Once, ordered_map, usable_cores
from facekit.core.sources import Source
from facekit.inference.aligned import check_crop, has_crop_size, whole_face
from facekit.inference.detectors.base import Detector
from facekit.inference.detectors.families import DetectorSource, open_detector
from facekit.inference.embedder import Embedder
from facekit.inference.prominence import dominant
from facekit.inference.quality import FEATURELESS
from facekit.inference.scan import Scan
from facekit.inference.verdict import Verification
from facekit.inference.video import is_video, scan_video
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelSource, named_detector
from facekit.runtime.naming import is_at_hand
from facekit.zoo.catalogue import DEFAULTS

Result = TypeVar("Result")
Item = TypeVar("Item")


class Pipeline:
    """A detector and a recogniser, each loaded when first needed. Threads may share one, and it can be pickled.

    Args:
        model: The recogniser: a file, a zoo name or `hf:owner/repo`. Default: $FACEKIT_MODEL, else `sface`.
        detector: The same for the detector, or any object whose `detect(rgb_array)` returns a list of `Face`.
        threads: How many cores to use. Default: all.
        runtime, precision: Default: the fastest here that keeps the model's outputs.
        min_score: The least detection score. Default: the detector's own.
        quick: Look no closer than 640 pixels across, which misses tiny faces.

    An image is a path, encoded bytes, a PIL image or a uint8 RGB array:

        if Pipeline().verify("a.jpg", "b.jpg"):
            print("The same person")
    """

    def __init__(
        self,
        model: ModelSource | None = None,
        detector: DetectorSource = None,
        *,
        threads: int | None = None,
        runtime: str | None = None,
        precision: str | None = None,
        min_score: float | None = None,
        quick: bool = False,
    ) -> None:
        self.compute = Compute(usable_cores() if threads is None else threads, runtime, precision)
        self._sources = model, detector, min_score, quick
        self._for_workers = False
        self._start()

    def _start(self) -> None:
        model, detector, min_score, quick = self._sources
        # By whether they are for workers.
        self._embedders: Once[bool, Embedder] = Once(
            lambda twin: self._embedders[False].for_workers() if twin else Embedder(model, self.compute)
        )
        self._detectors: Once[bool, Detector] = Once(
            lambda twin: (
                self._detectors[False].for_workers()
                if twin
                else open_detector(detector, self.compute, min_score, quick)
            )
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("compute", "_sources", "_for_workers")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def embedder(self) -> Embedder:
        return self._embedders[self._for_workers]

    @property
    def detector(self) -> Detector:
        return self._detectors[self._for_workers]

    @cached_property
    def workers(self) -> Self:
        """The same models for as many callers at once as there are threads, each of which gets one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _for_workers=True)
        return twin

    def sized_for(self, photos: int) -> Self:
        """A photo for each thread is fastest, once there are that many."""
        return self.workers if photos >= self.compute.threads else self

    def load(self, aligned: bool = False) -> None:
        """Load the models now, so that a bad one is one error and not one for each photo."""
        _ = self.embedder, aligned or self.detector

    def detect(self, image: ImageSource) -> list[Face]:
        """Every face, largest first."""
        return self.detector.detect(LazyPhoto(image))

    def embed(self, image: ImageSource, aligned: bool = False) -> tuple[list[Face], np.ndarray]:
        """Every face with its quality, and a unit vector for each. An aligned crop is one face."""
        photo = LazyPhoto(image)
        if aligned:
            return self.embedder.assess_crops(self.checked_crop(photo)[None], [whole_face(photo)])
        return self.embedder.assess(photo, self.detector.detect(photo))

    def embed_subject(self, image: ImageSource, aligned: bool = False) -> tuple[Face | None, np.ndarray]:
        """The one face that clearly dominates, and its embedding. Raises NoFaceError if it cannot be judged."""
        face, embedding = self.judge_subject(image, aligned)
        return None if aligned else face, embedding

    def judge_subject(self, image: ImageSource, aligned: bool = False) -> tuple[Face, np.ndarray]:
        """The same, with a face for an aligned crop too."""
        if aligned:
            (face,), (embedding,) = self.embed(image, aligned)
        else:
            photo = LazyPhoto(image)
            (face,), (embedding,) = self.embedder.assess(photo, [dominant(self.detector.detect(photo), photo)])
        if face.problem:
            doubt = ", or it is not an aligned crop" * (aligned and face.problem == FEATURELESS)
            raise NoFaceError(f"{name_of(image)}: the face cannot be judged{doubt}: {face.problem}")
        return face, embedding

    def checked_crop(self, photo: LazyPhoto) -> np.ndarray:
        """An image that is said to be aligned. One of a crop's own size is never worth a download to check."""
        crop = crop_of(photo, self.embedder.size)
        if self._has_detector or not has_crop_size(photo, self.embedder.size):
            try:
                detector = self.detector
            except FacekitError as error:
                raise FacekitError(
                    f"{photo.name}: is {photo.width} x {photo.height}, and only a detector can tell whether that "
                    f"is an aligned crop: {error}"
                ) from error
            check_crop(crop, photo.name, detector)
        return crop

    @cached_property
    def _has_detector(self) -> bool:
        return bool(named_detector(self._sources[1])) or is_at_hand(DEFAULTS[DETECTION])

    def verify(
        self, a: ImageSource, b: ImageSource, *, aligned: bool = False, threshold: float | None = None
    ) -> Verification:
        """Whether two photos show one person. A `threshold` is used as it is; the model's own follows the faces."""
        model = self.embedder.model
        base = model.card.require_threshold(model.source) if threshold is None else threshold
        faces, vectors = zip(*(self.judge_subject(image, aligned) for image in (a, b)), strict=True)
        calibration = model.card.calibration if threshold is None else None
        if threshold is None:
            qualities = np.array([face.quality for face in faces])
            first, second = caution(np.array(vectors), qualities, base, calibration.crowds if calibration else None)
            threshold = max(base, min(base + float(first @ second), MAX_THRESHOLD))
        similarity = float(vectors[0] @ vectors[1])
        used = (None, None) if aligned else faces
        far = calibration.far if calibration else None
        return Verification(similarity >= threshold, similarity, threshold, used, far, tuple(x.quality for x in faces))

    def scan(self, paths: Source | Iterable[Source], embed: bool = True, aligned: bool = False) -> Iterator[Scan]:
        """Stream photos, videos, folders of them, cameras and streams, in order, on all threads."""
        # Now, so that a bad model is one error and not one for each photo.
        _ = aligned or self.detector
        nothing = np.zeros((0, self.embedder.dimension if embed or aligned else 0), np.float32)
        files = find_files([paths] if isinstance(paths, str | os.PathLike | int) else paths, MEDIA_SUFFIXES)
        for moving, run in itertools.groupby(files, is_video):
            if moving:
                for path in run:
                    yield from scan_video(path, self, embed)
                continue
            photos = list(run)
            pipeline = self.sized_for(len(photos))
            for path, result in pipeline.each(partial(pipeline._scan_photo, embed, aligned), photos):
                yield Scan(path, [], nothing, str(result)) if isinstance(result, FacekitError) else result

    def _scan_photo(self, embed: bool, aligned: bool, path: str) -> Scan:
        if embed or aligned:
            return Scan(path, *self.embed(path, aligned))
        return Scan(path, self.detect(path), np.zeros((0, 0), np.float32))

    def each(
        self, work: Callable[[Item], Result], sources: Sequence[Item]
    ) -> Iterator[tuple[Item, Result | FacekitError]]:
        """Do some work on many photos, at once in a pipeline for `workers`. One bad photo does not stop the rest."""

        def attempt(source: Item) -> tuple[Item, Result | FacekitError]:
            try:
                return source, work(source)
            except FacekitError as error:
                # Its traceback would keep the decoded photo alive.
                return source, type(error)(str(error))

        if not self._for_workers:
            return map(attempt, sources)
        return ordered_map(attempt, sources, self.compute.threads)
