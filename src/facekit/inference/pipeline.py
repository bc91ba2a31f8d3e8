"""From photos to faces, embeddings and decisions."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np

from facekit.core.alignment import template
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.files import PathLike
from facekit.core.folders import MEDIA_SUFFIXES, VIDEO_SUFFIXES, find_files, has_suffix
from facekit.core.image import ImageSource, LazyPhoto, crop_of, read_crop
from facekit.core.parallel import Once, ordered_map, usable_cores
from facekit.inference.detectors.base import Detector
from facekit.inference.detectors.families import DetectorSource, open_detector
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

    def to_json(self) -> dict[str, Any]:
        faces = [face and face.to_json() for face in self.faces]
        return {"same": self.same, "similarity": self.similarity, "threshold": self.threshold, "faces": faces}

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
        # int8 is a property of the recogniser's file.
        floats = replace(self.compute, precision=None) if self.compute.precision == "int8" else self.compute
        # By whether they are for workers.
        self._embedders: Once[bool, Embedder] = Once(
            lambda twin: self._embedders[False].for_workers() if twin else Embedder(model, self.compute)
        )
        self._detectors: Once[bool, Detector] = Once(
            lambda twin: (
                self._detectors[False].for_workers() if twin else open_detector(detector, floats, min_score, quick)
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

    def embed(self, image: ImageSource) -> tuple[list[Face], np.ndarray]:
        """Every face, and a unit vector for each."""
        photo = LazyPhoto(image)
        return self.embedder.assess(photo, self.detector.detect(photo))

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
        # Now, so that a bad model is one error and not one for each photo.
        _ = aligned or self.detector
        nothing = np.zeros((0, self.embedder.dimension if embed or aligned else 0), np.float32)
        files = find_files([paths] if isinstance(paths, str | os.PathLike) else paths, MEDIA_SUFFIXES)
        for is_video, run in itertools.groupby(files, lambda path: has_suffix(path, VIDEO_SUFFIXES)):
            if not is_video or aligned:
                photos = list(run)
                pipeline = self.sized_for(len(photos))
                for path, result in pipeline.each(partial(pipeline._scan_photo, embed, aligned), photos):
                    yield Scan(path, [], nothing, str(result)) if isinstance(result, FacekitError) else result
                continue
            for path in run:
                try:
                    yield from scan_video(
                        path, self.workers.detector, self.embedder if embed else None, self.compute.threads
                    )
                except FacekitError as error:
                    yield Scan(path, [], nothing, str(error))

    def _scan_photo(self, embed: bool, aligned: bool, path: str) -> Scan:
        photo = LazyPhoto(path)
        if aligned:
            points = tuple(map(tuple, template((photo.height, photo.width)).tolist()))
            whole = Face((0, 0, photo.width, photo.height), 1.0, points)
            return Scan(path, [whole], self.embedder.embed(crop_of(photo, self.embedder.size)[None]))
        faces = self.detector.detect(photo)
        return (
            Scan(path, *self.embedder.assess(photo, faces))
            if embed
            else Scan(path, faces, np.zeros((0, 0), np.float32))
        )

    def each(
        self, work: Callable[[Source], Result], sources: Sequence[Source]
    ) -> Iterator[tuple[Source, Result | FacekitError]]:
        """Do some work on many photos, at once in a pipeline for `workers`. One bad photo does not stop the rest."""

        def attempt(source: Source) -> tuple[Source, Result | FacekitError]:
            try:
                return source, work(source)
            except FacekitError as error:
                # Its traceback would keep the decoded photo alive.
                return source, type(error)(str(error))

        if not self._for_workers:
            return map(attempt, sources)
        return ordered_map(attempt, sources, self.compute.threads)
