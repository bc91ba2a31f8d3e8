"""What is offered to a gallery, and the checks that keep a photo from being enrolled under the wrong name."""

import hashlib
import os
import sqlite3
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.image import ImageSource, name_of
from facekit.inference.matching import MAX_SCORES, Enrolled

_OVERRIDE = "--force enrols it anyway"


@dataclass(frozen=True)
class Enrolment:
    name: str
    image: ImageSource
    # None for an aligned crop, and for a photo that was refused.
    face: Face | None = None
    error: str | None = None
    quality: float | None = None

    def to_json(self) -> dict[str, Any]:
        box = self.face and self.face.to_json()["box"]
        quality = self.quality and round(self.quality, 3)
        return {"path": name_of(self.image), "name": self.name, "box": box, "quality": quality}


class Row(NamedTuple):
    """In the order of the table's columns."""

    name: str
    photo: bytes | None
    digest: str
    aligned: bool
    embedding: bytes
    quality: float

    @classmethod
    def of(
        cls, name: str, path: str | None, content: bytes, aligned: bool, embedding: np.ndarray, quality: float
    ) -> "Row":
        photo = None if path is None else os.fsencode(os.path.abspath(path))
        return cls(normal_name(name), photo, digest_of(content), aligned, embedding.astype("<f4").tobytes(), quality)


def normal_name(name: str) -> str:
    """macOS spells accents in folder names differently from a keyboard."""
    if not name.strip() or not all(unicodedata.category(letter) not in ("Cc", "Cs") for letter in name):
        raise FacekitError(f"{name!r} cannot be a person's name")
    return _composed(name)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _vectors(blobs: Sequence[bytes], dimension: int) -> np.ndarray:
    return np.frombuffer(b"".join(blobs), "<f4").reshape(len(blobs), dimension)


@dataclass(frozen=True)
class Offer:
    """New rows, against a gallery as it is before they are written."""

    rows: Sequence[Row]
    database: sqlite3.Connection
    enrolled: Enrolled
    # People whose earlier photos are about to go.
    replaced: Collection[str]

    @property
    def vectors(self) -> np.ndarray:
        return _vectors([row.embedding for row in self.rows], len(self.rows[0].embedding) // 4)

    def objections(
        self, photos: list[str], unlike: float | None, copy: float, guessed: Collection[str]
    ) -> dict[int, str]:
        """By row. Below `unlike` two photos are of different people, and from `copy` they are one photo."""
        errors = {}
        for index in () if unlike is None else self._strangers(unlike):
            name = self.rows[index].name
            errors[index] = f"{photos[index]}: is unlike the other photos of {name}; {_OVERRIDE}"
        sizes = Counter(row.name for row in self.rows)
        doubted = {name for index in errors if sizes[name := self.rows[index].name] > 1} & set(map(_composed, guessed))
        for index, row in enumerate(self.rows):
            if row.name in doubted:
                errors[index] = (
                    f"{os.path.dirname(photos[index]) or '.'}: seems to hold more than one person, so nobody is "
                    f"enrolled as {row.name}; give each a folder, or name them after their files with --by-filename"
                )
        for index, name in self._copies(copy):
            errors[index] = f"{photos[index]}: is also enrolled, or being enrolled, as {name}; {_OVERRIDE}"
        return errors

    def _copies(self, least: float) -> Iterator[tuple[int, str]]:
        """Each row whose photo is also there under another name, and that name."""
        for index, row in enumerate(self.rows):
            for (name,) in self.database.execute("SELECT name FROM faces WHERE digest = ?", (row.digest,)):
                if name != row.name and name not in self.replaced:
                    yield index, name
        offered = self.vectors
        sides = (self.enrolled.names, self.enrolled.vectors, self.replaced), ([x.name for x in self.rows], offered, ())
        for names, vectors, gone in sides:
            step = max(1, MAX_SCORES // max(len(vectors), 1))
            for start in range(0, len(offered) if len(vectors) else 0, step):
                for index, other in np.argwhere(offered[start : start + step] @ vectors.T >= least).tolist():
                    if names[other] != self.rows[start + index].name and names[other] not in gone:
                        yield start + index, names[other]

    def _strangers(self, least: float) -> Iterator[int]:
        """Each row that no chain of similar photos links to its person's earlier ones or, if none, to most of them."""
        offered, by_name = self.vectors, defaultdict(list)
        for index, row in enumerate(self.rows):
            by_name[row.name].append(index)
        for name, indices in by_name.items():
            stored = self.database.execute("SELECT embedding FROM faces WHERE name = ?", (name,))
            earlier = _vectors([] if name in self.replaced else [blob for (blob,) in stored], offered.shape[1])
            new = offered[indices]
            linked = _linked(new, earlier if len(earlier) else new[[(new @ new.mean(0)).argmax()]], least)
            majority = len(earlier) or 2 * linked.sum() > len(new)
            yield from (index for index, kept in zip(indices, linked, strict=True) if not (kept and majority))


def _linked(vectors: np.ndarray, seeds: np.ndarray, least: float) -> np.ndarray:
    linked = np.zeros(len(vectors), bool)
    while len(seeds) and not linked.all():
        waiting, step = np.flatnonzero(~linked), max(1, MAX_SCORES // len(seeds))
        near = [(vectors[waiting[at : at + step]] @ seeds.T).max(1) >= least for at in range(0, len(waiting), step)]
        reached = waiting[np.concatenate(near)]
        linked[reached], seeds = True, vectors[reached]
    return linked
