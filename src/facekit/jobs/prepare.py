"""A folder of aligned crops that mirrors a folder of raw photos."""

import logging
import os
import time
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike, atomic_path, claim_folder, read_head, remove_temporaries
from facekit.core.folders import find_files, walk
from facekit.core.image import encode_image
from facekit.inference.cropping import align_all
from facekit.inference.pipeline import Pipeline
from facekit.jobs.crop_journal import CropJournal, Record, digest_of, stamp_of

log = logging.getLogger(__name__)


def prepare(pipeline: Pipeline, photos: PathLike, out: PathLike, side: int = 112) -> tuple[int, dict[str, str]]:
    """Align new and changed photos, and remove the crops of those that are gone. Returns the count and the rejects."""
    photos, out = Path(photos), Path(out)
    if not photos.is_dir():
        raise FacekitError(f"{photos}: no such folder")
    if out.resolve().is_relative_to(photos.resolve()) or photos.resolve().is_relative_to(out.resolve()):
        raise FacekitError(f"{out}: must be apart from {photos}, so that crops and photos do not mix")
    files, root = find_files([photos]), str(photos.resolve())
    sources, rejects = _crop_names(files, photos)
    stamps = {name: stamp_of(file) for name, file in sources.items()}
    # A detector that does not load must not cost any crop.
    _ = pipeline.detector
    claim_folder(out, ".facekit-crops", str(side).encode(), "prepare")
    with FileLock(out / ".facekit-crops.lock"):
        remove_temporaries(out)
        journal = CropJournal(out)
        if not journal.path.exists():
            _adopt_earlier_crops(journal, root, sources, side)
        _remove_stale(journal, root, stamps)
        journal.save()
        jobs = []
        for name, file in sources.items():
            if not os.path.lexists(out / name):
                jobs.append((file, out / name))
            elif name not in journal.records:
                rejects[file] = f"{file}: {out / name} is in the way, and `facekit prepare` did not write it"

        def note(target: Path, crop: bytes) -> None:
            name = target.relative_to(out).as_posix()
            journal.add(name, Record(root, stamps[name], digest_of(crop)))

        rejects |= align_all(pipeline, jobs, (side, side), before_writing=note)
    if others := [name for name in _names_in(out) if name not in sources]:
        log.warning(
            "Files in %s that are not from %s, left as they are: %s, first %s", out, photos, len(others), others[0]
        )
    return len(files) - len(rejects), rejects


def _crop_names(files: list[str], photos: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The photo for each crop's name, and the reason for each photo that has none."""
    sources: dict[str, str] = {}
    rejects = {}
    for file in files:
        # The whole name stays, so that a.png and a.jpg do not meet.
        name = Path(file).relative_to(photos).as_posix().removesuffix(".jpg") + ".jpg"
        if sources.setdefault(name, file) != file:
            rejects[file] = f"{file}: its crop would have the same name as that of {sources[name]}"
    return sources, rejects


def _names_in(folder: Path) -> list[str]:
    start = len(os.path.join(folder, ""))
    return [file[start:].replace(os.sep, "/") for file in walk(folder)]


def _remove_stale(journal: CropJournal, root: str, stamps: dict[str, str]) -> None:
    """Afterwards the journal lists only crops that are up to date, or that another folder of photos gave."""
    # A folder that is gone, and whose photos are now here, has been moved.
    earlier = {record.photos for name, record in journal.records.items() if name in stamps}
    roots = {root} | {folder for folder in earlier if not os.path.isdir(folder)}
    kept, gone = {}, 0
    for name in _names_in(journal.folder):
        if not (record := journal.records.get(name)):
            continue
        if name not in stamps and record.photos not in roots:
            kept[name] = record
        elif record.stamp and record.stamp == stamps.get(name) and os.path.getsize(journal.folder / name):
            kept[name] = record._replace(photos=root)
        elif journal.wrote(name):
            _remove(journal.folder, name)
            gone += name not in stamps
    journal.records = kept
    if gone:
        log.info("Crops removed because their photos are gone: %s", gone)


def _adopt_earlier_crops(journal: CropJournal, root: str, wanted: Collection[str], side: int) -> None:
    """Version 0.1 kept no journal. Its crops are known by their JPEG header, which is strong evidence but no proof."""
    blank = encode_image(np.zeros((side, side, 3), np.uint8), "crop.jpg")
    header = blank[: blank.index(b"\xff\xda")]
    orphans = []
    for name in _names_in(journal.folder):
        path = journal.folder / name
        if name.endswith(".jpg") and path.is_file() and path.resolve() == journal.folder.resolve() / name:
            head = read_head(path)
            if name in wanted and (not head or head.startswith(header)):
                journal.records[name] = Record(root, "", digest_of(path.read_bytes()))
            elif head.startswith(header):
                orphans.append(name)
    if orphans:
        archive = journal.folder / time.strftime(".set-aside-%Y%m%d-%H%M%S.zip")
        with atomic_path(archive, private=True) as temporary, zipfile.ZipFile(temporary, "w") as packed:
            for name in orphans:
                # Zip holds only names that are valid text.
                text = os.fsencode(name).decode(errors="backslashreplace")
                packed.writestr(text, (journal.folder / name).read_bytes())
        for name in orphans:
            _remove(journal.folder, name)
        log.warning(
            "Earlier crops with no photo: %s. They are now in %s; delete it to erase them", len(orphans), archive
        )
    journal.save()


def _remove(folder: Path, name: str) -> None:
    """With the folders that this leaves empty, which are named after people."""
    (folder / name).unlink()
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()
