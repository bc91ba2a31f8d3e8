"""Raw photos to aligned crops."""

from collections.abc import Callable, Sequence
from pathlib import Path

from facekit.core.alignment import align
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.files import PathLike, claim_folder, write_bytes
from facekit.core.folders import find_files
from facekit.core.image import LazyPhoto, encode_image
from facekit.core.parallel import progress
from facekit.inference.pipeline import Pipeline
from facekit.inference.prominence import dominant

Chooser = Callable[[list[Face], LazyPhoto], Face]


def align_all(
    pipeline: Pipeline, jobs: Sequence[tuple[str, Path]], size: tuple[int, int], choose: Chooser = dominant
) -> dict[str, str]:
    """Write the crop of each (photo, target). Returns the reason for each photo that was rejected."""
    detector = pipeline.detector

    def work(job: tuple[str, Path]) -> bytes:
        photo = LazyPhoto(job[0])
        return encode_image(align(photo, choose(detector.detect(photo), photo).landmarks, size), job[1])

    rejects = {}
    for (source, target), crop in progress(pipeline.each(work, jobs), "Aligning", len(jobs)):
        if isinstance(crop, FacekitError):
            rejects[source] = str(crop)
        else:
            # A crop can be made again, so it is not worth waiting for the disk.
            write_bytes(target, crop, durable=False, private=True)
    return rejects


def prepare(pipeline: Pipeline, photos: PathLike, out: PathLike, side: int = 112) -> tuple[int, dict[str, str]]:
    """Mirror a folder as crops, skipping those that are up to date. Returns their number, and the rejects."""
    photos, out = Path(photos), Path(out)
    if not photos.is_dir():
        raise FacekitError(f"{photos}: no such folder")
    if out.resolve().is_relative_to(photos.resolve()) or photos.resolve().is_relative_to(out.resolve()):
        raise FacekitError(f"{out}: must be apart from {photos}, so that crops and photos do not mix")
    files = find_files([photos])
    claim_folder(out, ".facekit-crops", str(side).encode(), "prepare")
    # The whole name stays, so that a.png and a.jpg do not meet.
    names = [str(Path(file).relative_to(photos)) for file in files]
    targets = [out / (name if name.endswith(".jpg") else f"{name}.jpg") for name in names]
    jobs = [
        (file, target)
        for file, target in zip(files, targets, strict=True)
        if not (target.exists() and target.stat().st_size and target.stat().st_mtime >= Path(file).lstat().st_mtime)
    ]
    rejects = align_all(pipeline, jobs, (side, side))
    return len(files) - len(rejects), rejects
