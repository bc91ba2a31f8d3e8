"""Sets of photos, and their division into people to learn from and people to score on."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.core.folders import find_files
from facekit.core.tables import read_list
from facekit.data.image_table import ImageTable
from facekit.data.recordio import read_records

log = logging.getLogger(__name__)

MAX_HELD_OUT_PHOTOS = 6000


@dataclass(frozen=True, eq=False)
class PhotoSet:
    source: str
    images: ImageTable
    # Each photo's person, as an index of `names`. None where nobody has said who is in them.
    labels: np.ndarray | None = None
    names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.images)

    @classmethod
    def of(cls, source: object, files: list[str], people: list[str] | None = None) -> Self:
        numbers = {name: number for number, name in enumerate(sorted(set(people or ())))}
        if not people or len(numbers) < 2:
            return cls(str(source), ImageTable.of_paths(files))
        labels = np.fromiter(map(numbers.__getitem__, people), np.int32)
        return cls(str(source), ImageTable.of_paths(files), labels, tuple(numbers))

    @classmethod
    def find(cls, root: PathLike, listing: PathLike | None = None) -> Self:
        """From RecordIO, a list file, a folder for each person, or one flat folder of unlabelled photos."""
        if listing is None and (records := record_file(root)):
            images, labels = read_records(records)
            numbers, labels = np.unique(labels, return_inverse=True)
            names = tuple(map(str, numbers.tolist()))
            return cls(str(records), images, labels, names) if len(names) > 1 else cls(str(records), images)
        if not os.path.isdir(root):
            raise FacekitError(f"{root}: no such folder")
        if listing is not None:
            return cls.of(listing, *read_list(listing, root))
        files, start = find_files([root]), len(os.path.join(root, ""))
        people = [file[start : max(file.find(os.sep, start), 0)] for file in files]
        if 2 * people.count("") > len(files) or len({*people} - {""}) < 2:
            return cls.of(root, files)
        report_left_out([f"{file}: is in no person's folder" for file, x in zip(files, people, strict=True) if not x])
        return cls.of(root, [file for file, x in zip(files, people, strict=True) if x], [x for x in people if x])

    @property
    def people(self) -> list[str] | None:
        return None if self.labels is None else [self.names[label] for label in self.labels]

    def unlabelled(self) -> Self:
        return replace(self, labels=None, names=())

    def only(self, chosen: np.ndarray) -> Self:
        """People who have no photo left are dropped, so that labels stay consecutive."""
        if self.labels is None:
            return replace(self, images=self.images[chosen])
        labels = self.labels[chosen]
        present = np.bincount(labels, minlength=len(self.names)) > 0
        names = tuple(name for name, kept in zip(self.names, present, strict=True) if kept)
        return replace(self, images=self.images[chosen], labels=(present.cumsum() - 1)[labels], names=names)

    def hold_out(self, share: float, least: int = 2) -> tuple[Self, Self]:
        """The rest, and a share of the people (without labels, of the photos). The same on every run."""
        units = np.arange(len(self)) if self.labels is None else self.labels
        counts = np.bincount(units)
        order = np.random.default_rng(0).permutation(len(counts))
        # One much-photographed person must not fill the held-out set.
        order = order[np.argsort(counts[order] > MAX_HELD_OUT_PHOTOS // 20, kind="stable")]
        share = min(share, MAX_HELD_OUT_PHOTOS / len(units))
        # Only people with several photos give pairs of the same person, so each side gets its share of them.
        several, single = order[counts[order] > 1], order[counts[order] == 1]
        held = several[: max(least, round(share * len(several)))]
        held = np.concatenate([held, single[: max(least - len(held), round(share * len(single)))]])
        if len(order) - len(held) < 2:
            kind = "photos" if self.labels is None else "people"
            raise FacekitError(f"{self.source}: has {len(order)} {kind}, too few to hold {len(held)} out for scoring")
        chosen = np.isin(units, held)
        return self.only(~chosen), self.only(chosen)


def record_file(root: PathLike) -> Path | None:
    """The RecordIO file that `root` is, or holds under InsightFace's name."""
    if Path(root).suffix.lower() == ".rec":
        return Path(root)
    return Path(root, "train.rec") if Path(root, "train.rec").is_file() else None


def report_left_out(reasons: list[str]) -> None:
    for reason in reasons:
        log.warning("Left out %s", reason)
