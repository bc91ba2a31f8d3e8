"""The aligned crop of each photo's subject."""

from collections.abc import Callable, Sequence
from pathlib import Path

from facekit.core.alignment import align
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.files import write_bytes
from facekit.core.image import LazyPhoto, encode_image
from facekit.core.parallel import progress
from facekit.inference.pipeline import Pipeline
from facekit.inference.prominence import dominant

Chooser = Callable[[list[Face], LazyPhoto], Face]


def align_all(
    pipeline: Pipeline,
    jobs: Sequence[tuple[str, Path]],
    size: tuple[int, int],
    choose: Chooser = dominant,
    before_writing: Callable[[Path, bytes], None] = lambda *_: None,
) -> dict[str, str]:
    """Write the crop of each (photo, target). Returns the reason for each photo that was rejected."""
    pipeline = pipeline.sized_for(len(jobs))
    detector = pipeline.detector

    def work(job: tuple[str, Path]) -> bytes:
        photo = LazyPhoto(job[0])
        return encode_image(align(photo, choose(detector.detect(photo), photo).landmarks, size), job[1])

    rejects = {}
    for (source, target), crop in progress(pipeline.each(work, jobs), "Aligning", len(jobs)):
        if isinstance(crop, FacekitError):
            rejects[source] = str(crop)
        else:
            before_writing(target, crop)
            # A crop can be made again, so it is not worth waiting for the disk.
            write_bytes(target, crop, durable=False, private=True)
    return rejects
