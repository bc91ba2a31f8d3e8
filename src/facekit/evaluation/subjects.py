"""The one face that each photo of a data set is about."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from facekit.core.alignment import align
from facekit.core.errors import FacekitError, NoFaceError
from facekit.core.face import Face
from facekit.core.image import ImageSource, LazyPhoto, crop_of
from facekit.inference.aligned import whole_face
from facekit.inference.pipeline import Pipeline
from facekit.inference.prominence import most_prominent

Item = TypeVar("Item")
Result = TypeVar("Result")
CHECKED = 16


@dataclass(frozen=True)
class CropSource:
    pipeline: Pipeline
    aligned: bool

    def subject(self, image: ImageSource) -> tuple[Face, np.ndarray]:
        """The face and its crop. In a raw photo that is the largest and most central, as data sets frame them."""
        photo, pipeline = LazyPhoto(image), self.pipeline.workers
        if self.aligned:
            return whole_face(photo), crop_of(photo, pipeline.embedder.size)
        face = most_prominent(pipeline.detector.detect(photo), photo)
        return face, align(photo, face.landmarks, pipeline.embedder.size)

    def each(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[tuple[Item, Result | None]]:
        """None for a photo with no usable face. One that cannot be read is an error, or it would change the score."""
        self.pipeline.load(self.aligned)
        for item, result in self.pipeline.workers.each(work, items):
            if isinstance(result, FacekitError) and not isinstance(result, NoFaceError):
                raise result
            yield item, None if isinstance(result, FacekitError) else result

    def check(self, images: Sequence[ImageSource]) -> None:
        """Refuse whole photos that are said to be crops. Any set has a few bad crops, so most must fail."""
        sample = images[:: max(1, len(images) // CHECKED)] if self.aligned else []
        results = self.pipeline.each(lambda image: self.pipeline.checked_crop(LazyPhoto(image)), sample)
        if 2 * len(errors := [x for _, x in results if isinstance(x, FacekitError)]) > len(sample):
            raise errors[0]
