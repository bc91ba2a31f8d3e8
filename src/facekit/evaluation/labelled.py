"""Photos with their people and, if given, their groups: from a tree of folders or from a list."""

import itertools
import os
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.core.folders import find_people
from facekit.core.tables import Row, names_photos, photo_rows, read_list, read_rows
from facekit.evaluation.subjects import CropSource

_SAMPLED = 15


def read_labelled(source: PathLike, grouped: bool = False) -> tuple[list[str], list[str], list[str]]:
    """With `grouped`, a tree is group/person/photo. The groups are an empty list where there are none."""
    if os.path.isfile(source):
        (photos, people), groups = read_list(source, os.path.dirname(source)), read_groups(source, read_rows(source))
        if groups and all(_key(person) == _key(group) for person, group in zip(people, groups, strict=True)):
            raise FacekitError(f"{source}: has a column of groups, but none of people; add one headed `person`")
        return photos, people, groups
    photos, tops = find_people(source)
    if not grouped:
        return photos, tops, []
    parts = [Path(photo).relative_to(source).parts for photo in photos]
    if shallow := [photo for photo, names in zip(photos, parts, strict=True) if len(names) < 3]:
        raise FacekitError(f"{shallow[0]}: is in no person's folder; with groups, the layout is group/person/photo")
    return photos, ["/".join(names[:2]) for names in parts], tops


def read_groups(path: PathLike, rows: list[Row]) -> list[str]:
    """Each row's cell under the heading `group`, if there is one."""
    titles = list(itertools.takewhile(lambda row: not names_photos(row[1]), rows))
    if not titles or "group" not in map(str.lower, titles[-1][1]):
        return []
    groups, spellings = [], dict[str, str]()
    for number, _, cells in photo_rows(path, rows, ("group",)):
        if len(cells) != 1:
            raise FacekitError(f"{path}, line {number}: has no group")
        groups.append(spellings.setdefault(_key(cells[0]), cells[0]))
    return groups


def _key(group: str) -> str:
    """People type one group in several ways."""
    return unicodedata.normalize("NFKC", group).casefold().rstrip(".")


def holds_groups(folder: PathLike, crops: CropSource) -> bool:
    """Whether a tree three deep is group/person/photo, and not person/album/photo. Only the faces can tell."""
    if not os.path.isdir(folder):
        return False
    tree: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for photo in find_people(folder)[0]:
        if len(parts := Path(photo).relative_to(folder).parts) < 3:
            return False
        tree[parts[0]][parts[1]].append(photo)
    tops = [list(inner.values()) for inner in tree.values()]
    within = [(photos[0], photos[-1]) for top in tops for photos in top if len(photos) > 1]
    between = [(a[0], b[0]) for top in tops for a, b in itertools.pairwise(top)]
    across = [(a[index % len(a)][0], b[index % len(b)][0]) for a, b in itertools.pairwise(tops) for index in range(5)]

    def similarity(pair: tuple[str, str]) -> float:
        first, second = crops.pipeline.workers.embedder.embed(np.stack([crops.subject(x)[1] for x in pair]))
        return float(first @ second)

    samples = [pairs[:: max(1, len(pairs) // _SAMPLED)] for pairs in (within, between, across)]
    scores = [[x for _, x in crops.each(similarity, pairs) if x is not None] for pairs in samples]
    if not scores[1] or not scores[2]:
        return False
    # With one photo in each inner folder, a good recogniser's usual same-person score stands in.
    same, inner, strangers = (float(np.median(x or [0.6])) for x in scores)
    return inner - strangers < 0.35 * (same - strangers)
