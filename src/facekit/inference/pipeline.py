"""From photos to faces, embeddings and decisions."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from facekit.core.alignment import template
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.files import PathLike
from facekit.core.folders import MEDIA_SUFFIXES, VIDEO_SUFFIXES, find_files, has_suffix
from facekit.core.image import ImageSource, LazyPhoto, crop_of, read_crop
from facekit.core.parallel import Once, ordered_map, usable_cores
from facekit.inference.detectors.base import Detector, open_detector
from facekit.inference.embedder import Embedder
from facekit.inference.prominence import dominant
from facekit.inference.scan import Scan
from facekit.inference.video import scan_video
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelSource

Result = TypeVar("Result")
Source = TypeVar("Source")


@dataclass(frozen=True)
class Verification:
    same: bool
    similarity: float
    threshold: float
    # The face used in each photo. None for an aligned crop.
    faces: tuple[Face | None, Face | None]

    def __str__(self) -> str:
        verdict = "same person" if self.same else "different people"
        return f"{verdict} (similarity {self.similarity:.3f}, threshold {self.threshold:.3f})"

    def __bool__(self) -> bool:
        # Otherwise `if pipeline.verify(a, b):` would let everyone in.
        return self.same


class Pipeline:
    """Safe to share between threads. Each model is loaded when it is first needed.

    An image is a path, encoded bytes, a PIL image or a uint8 RGB array.
    """

    def __init__(
        self,
        model: ModelSource | None = None,
        detector: ModelSource | None = None,
        *,
        threads: int | None = None,
        runtime: str | None = None,
        precision: str | None = None,
        min_score: float | None = None,
        quick: bool = False,
    ) -> None:
        self.compute = Compute(usable_cores() if threads is None else threads, runtime, precision)
        # int8 is a property of the recogniser's file.
        for_detector = Compute(self.compute.threads, runtime, None if precision == "int8" else precision)
        self._embedder: Once[None, Embedder] = Once(lambda _: Embedder(model, self.compute))
        self._detector: Once[None, Detector] = Once(lambda _: open_detector(detector, for_detector, min_score, quick))

    @property
    def embedder(self) -> Embedder:
        return self._embedder[None]

    @property
    def detector(self) -> Detector:
        return self._detector[None]

    def load(self, aligned: bool = False) -> None:
        """Load the models now, so that a bad one is one error and not one for each photo."""
        _ = self.embedder, aligned or self.detector

    def detect(self, image: ImageSource) -> list[Face]:
        """Every face, largest first."""
        return self.detector.detect(LazyPhoto(image))

    def embed(self, image: ImageSource) -> tuple[list[Face], np.ndarray]:
        """Every face, and a unit vector for each."""
        photo = LazyPhoto(image)
        faces = self.detector.detect(photo)
        return faces, self.embedder.embed_faces(photo, faces)

    def embed_subject(self, image: ImageSource, aligned: bool = False) -> tuple[Face | None, np.ndarray]:
        """The one face that clearly dominates, and its embedding. Raises NoFaceError if there is none."""
        if aligned:
            return None, self.embedder.embed(read_crop(image, self.embedder.size)[None])[0]
        photo = LazyPhoto(image)
        face = dominant(self.detector.detect(photo), photo)
        return face, self.embedder.embed_faces(photo, [face])[0]

    def verify(
        self, a: ImageSource, b: ImageSource, *, aligned: bool = False, threshold: float | None = None
    ) -> Verification:
        """Whether two photos show the same person, at the model's calibrated threshold."""
        if threshold is None:
            model = self.embedder.model
            threshold = model.card.require_threshold(model.source)
        (face_a, first), (face_b, second) = self.embed_subject(a, aligned), self.embed_subject(b, aligned)
        similarity = float(first @ second)
        return Verification(similarity >= threshold, similarity, threshold, (face_a, face_b))

    def scan(self, paths: PathLike | Iterable[PathLike], embed: bool = True, aligned: bool = False) -> Iterator[Scan]:
        """Stream photos, videos and folders of them, in order, on all threads."""
        detector, embedder = None if aligned else self.detector, self.embedder if embed else None
        nothing = np.zeros((0, embedder.dimension if embedder else 0), np.float32)

        def scan_photo(path: str) -> Scan:
            photo = LazyPhoto(path)
            if detector is None:
                size = self.embedder.size
                whole = Face(
                    (0, 0, photo.width, photo.height),
                    1.0,
                    tuple(map(tuple, template((photo.height, photo.width)).tolist())),
                )
                return Scan(path, [whole], self.embedder.embed(crop_of(photo, size)[None]))
            faces = detector.detect(photo)
            return Scan(path, faces, embedder.embed_faces(photo, faces) if embedder else nothing)

        files = find_files([paths] if isinstance(paths, str | os.PathLike) else paths, MEDIA_SUFFIXES)
        for is_video, run in itertools.groupby(files, lambda path: has_suffix(path, VIDEO_SUFFIXES)):
            if not is_video or detector is None:
                for path, result in self.each(scan_photo, list(run)):
                    yield Scan(path, [], nothing, str(result)) if isinstance(result, FacekitError) else result
                continue
            for path in run:
                try:
                    yield from scan_video(path, detector, embedder, self.compute.threads)
                except FacekitError as error:
                    yield Scan(path, [], nothing, str(error))

    def each(
        self, work: Callable[[Source], Result], sources: Sequence[Source]
    ) -> Iterator[tuple[Source, Result | FacekitError]]:
        """Do some work on many photos at once. One bad photo does not stop the rest."""

        def attempt(source: Source) -> tuple[Source, Result | FacekitError]:
            try:
                return source, work(source)
            except FacekitError as error:
                # Its traceback would keep the decoded photo alive.
                return source, type(error)(str(error))

        if len(sources) < self.compute.threads:
            return map(attempt, sources)
        return ordered_map(attempt, sources, self.compute.threads)
