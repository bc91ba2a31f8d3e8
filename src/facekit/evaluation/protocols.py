"""What to score: photos, the pairs to compare and, where known, who is in each."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.core.folders import walk
from facekit.core.tables import Row, locate, names_photos, photo_rows, read_rows
from facekit.evaluation.bin_file import read_bin
from facekit.evaluation.labelled import read_groups, read_labelled

FOLDS = 10
PAIRS_FROM_A_FOLDER = 6000
# All pairs of this many photos are half a gigabyte of scores.
MAX_PHOTOS_FOR_ALL_PAIRS = 16_000
_TRUTH_HEADINGS = ("same", "issame", "is_same", "same_person", "match", "label")
_TRUTH = dict.fromkeys(("1", "1.0", "true", "yes", "y", "same"), True) | dict.fromkeys(
    ("0", "0.0", "-1", "false", "no", "n", "different"), False
)


@dataclass(frozen=True)
class PairSet:
    source: str
    # Paths, or encoded images.
    images: list[Any]
    # [pair, 2] indices of images. Folds are consecutive blocks.
    pairs: np.ndarray
    same: np.ndarray
    people: list[str] | None = None
    # Whether the pairs are a sample of our own and not the user's list.
    sampled: bool = False
    # Whether the format holds aligned crops by definition.
    aligned: bool = False
    # For each photo if the people are known, and otherwise for each pair.
    groups: list[str] | None = None

    def __post_init__(self) -> None:
        if len(self.same) < FOLDS or self.same.all() or not self.same.any():
            raise FacekitError(f"{self.source}: needs {FOLDS} pairs or more, of both the same and different people")


# Labelled pairs, or bare crops.
Unseen = PairSet | list[Any]


def images_of(unseen: Unseen) -> list[Any]:
    return unseen.images if isinstance(unseen, PairSet) else unseen


def read_protocol(pairs: PathLike | None, images: PathLike | None, grouped: bool = False) -> PairSet:
    if pairs is None:
        if images is None:
            raise FacekitError("nothing to score: give --pairs FILE, or --images DIR with a folder for each person")
        return _from_labelled(images, grouped)
    if os.path.isdir(pairs):
        return _from_labelled(pairs, grouped)
    if Path(pairs).suffix.lower() == ".bin":
        return _indexed(pairs, *read_bin(pairs), aligned=True)
    rows = read_rows(pairs)
    root = Path(pairs).parent if images is None else Path(images)
    if not root.is_dir():
        raise FacekitError(f"{root}: no such folder")
    if not any(names_photos(fields) for _, fields in rows):
        return _from_lfw(pairs, rows, root)
    if all(len(photos) < 2 for _, photos, _ in photo_rows(pairs, rows, ())):
        return _from_two_lines(pairs, rows, root)
    return _from_list(pairs, rows, root)


def _from_labelled(source: PathLike, grouped: bool) -> PairSet:
    photos, people, groups = read_labelled(source, grouped)
    protocol = from_people(str(source), photos, people)
    group_of = dict(zip(photos, groups, strict=False))
    return replace(protocol, groups=[group_of[photo] for photo in protocol.images]) if groups else protocol


def from_people(source: str, images: list[Any], people: list[str]) -> PairSet:
    """Balanced pairs, the same on every run, in order of person so that folds share few people."""
    random = np.random.default_rng(0)
    by_person = defaultdict(list)
    for index, person in enumerate(people):
        by_person[person].append(index)
    if len(by_person) < 2 or max(map(len, by_person.values())) < 2:
        raise FacekitError(f"{source}: needs at least two people, and two photos of one of them")
    groups = list(by_person.values())
    if len(images) > MAX_PHOTOS_FOR_ALL_PAIRS:
        groups = [groups[index][:100] for index in random.permutation(len(groups))]
        groups = groups[: np.searchsorted(np.cumsum([len(group) for group in groups]), MAX_PHOTOS_FOR_ALL_PAIRS)]
    order = [index for group in groups for index in group]
    genuine, start = [], 0
    for group in groups:
        # A person with very many photos must not make up the whole sample.
        chosen = start + random.permutation(len(group))[:20]
        genuine += [(chosen[a], chosen[b], start, len(group)) for a in range(len(chosen)) for b in range(a)]
        start += len(group)
    a, b, first, count = np.array(genuine)[np.sort(random.permutation(len(genuine))[: PAIRS_FROM_A_FOLDER // 2])].T
    strangers = (first + count + random.integers(len(order) - count)) % len(order)
    pairs = np.stack([a, b, a, strangers], 1).reshape(-1, 2)
    same = np.arange(len(pairs)) % 2 == 0
    return PairSet(source, [images[i] for i in order], pairs, same, [people[i] for i in order], sampled=True)


def _indexed(
    source: PathLike, files: list[Any], same: list[bool], named: bool = False, aligned: bool = False
) -> PairSet:
    numbers = {file: index for index, file in enumerate(dict.fromkeys(files))}
    pairs = np.array([numbers[file] for file in files]).reshape(-1, 2)
    people = [Path(file).parent.name for file in numbers] if named else None
    return PairSet(str(source), list(numbers), pairs, np.array(same), people, aligned=aligned)


def _from_list(path: PathLike, rows: list[Row], root: Path) -> PairSet:
    files, same = [], []
    for number, photos, others in photo_rows(path, rows, _TRUTH_HEADINGS):
        if len(photos) != 2 or len(others) != 1 or others[0].lower() not in _TRUTH:
            raise FacekitError(f"{path}, line {number}: expected two photos and 1 or 0, found {photos + others}")
        files += [_existing(path, number, root, photo) for photo in photos]
        same.append(_TRUTH[others[0].lower()])
    return replace(_indexed(path, files, same), groups=read_groups(path, rows) or None)


def _existing(path: PathLike, line: int, root: Path, photo: str) -> str:
    if not os.path.isfile(file := locate(root, photo)):
        raise FacekitError(f"{path}, line {line}: {file} does not exist")
    return file


def _from_two_lines(path: PathLike, rows: list[Row], root: Path) -> PairSet:
    """CALFW and CPLFW: a line for each photo of a pair, with 0 for two people, and 1 or the pair's fold for one."""
    truths = _TRUTH | {str(fold): True for fold in range(2, FOLDS + 1)}
    files: list[str] = []
    marks: list[str] = []
    for number, photos, others in photo_rows(path, rows, _TRUTH_HEADINGS):
        mark = " ".join(others).lower().removesuffix(".0")
        if not photos or mark not in truths or (len(marks) % 2 and mark != marks[-1]):
            raise FacekitError(
                f"{path}, line {number}: expected two lines a pair, each with a photo and the same mark (0 for two "
                f"people), found {photos + others}; a list of photos and their people goes in --images"
            )
        files.append(_existing(path, number, root, photos[0]))
        marks.append(mark)
    if len(files) % 2:
        raise FacekitError(f"{path}: its last photo has no partner; is the file cut short?")
    listed = _indexed(path, files, [truths[mark] for mark in marks[::2]])
    # All pairs of one person come first in these files, and a fold is a tenth of each kind.
    same, folds = listed.same, np.zeros(len(listed.same), int)
    for kind in (same, ~same):
        folds[kind] = FOLDS * np.arange(kind.sum()) // kind.sum()
    order = np.argsort(folds, kind="stable")
    people = [re.sub(r"_\d+$", "", Path(file).stem) for file in listed.images]
    named = all((people[a] == people[b]) == truth for (a, b), truth in zip(listed.pairs, same, strict=True))
    return replace(listed, pairs=listed.pairs[order], same=same[order], people=people if named else None)


def _from_lfw(path: PathLike, rows: list[Row], root: Path) -> PairSet:
    by_stem = {
        unicodedata.normalize("NFC", os.path.splitext(os.path.relpath(file, root))[0]): file for file in walk(root)
    }
    files: list[str] = []
    same: list[bool] = []
    promised = None
    for number, fields in rows:
        line = unicodedata.normalize("NFC", " ".join(fields).strip())
        if not same and (header := re.fullmatch(r"(?:(\d{1,9})\s+)?(\d{1,9})", line)):
            promised = 2 * int(header[1] or 1) * int(header[2])
            continue
        pair = re.fullmatch(r"(.+?)\s+(\d{1,9})\s+(?:(.+?)\s+)?(\d{1,9})", line[:1000])
        if not pair:
            if same or promised:
                raise FacekitError(f"{path}, line {number}: expected `name i j` or `name i name j`, found {line!r}")
            continue
        for name, index in ((pair[1], pair[2]), (pair[3] or pair[1], pair[4])):
            stem = os.path.join(name, f"{name}_{int(index):04d}")
            if stem not in by_stem:
                raise FacekitError(f"{path}, line {number}: {root / stem}.jpg does not exist; is --images right?")
            files.append(by_stem[stem])
        same.append(pair[3] in (None, pair[1]))
    if promised not in (None, len(same)):
        raise FacekitError(f"{path}: its header promises {promised} pairs, but it has {len(same)}")
    return _indexed(path, files, same, named=True)
