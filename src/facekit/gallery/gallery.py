"""1:N recognition against enrolled people."""

import hashlib
import os
import sqlite3
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from dataclasses import replace as changed
from typing import Any, Self

import numpy as np

from facekit.core.card import MAX_FAR
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.files import PathLike, read_bytes
from facekit.core.folders import find_files
from facekit.core.image import MAX_FILE_BYTES, ImageSource
from facekit.core.parallel import progress
from facekit.gallery.index import GalleryIndex
from facekit.gallery.store import GalleryStore
from facekit.inference.pipeline import Pipeline

DEFAULT_FAR = 0.01
MAX_SCORES = 32_000_000


@dataclass(frozen=True)
class Match:
    # None for a stranger.
    name: str | None
    # To the nearest enrolled face. None if the gallery is empty.
    similarity: float | None
    # What that similarity had to reach.
    threshold: float | None = None
    quality: float | None = None
    # Why the face could not be judged.
    problem: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return (self.name or "unknown") + ("" if self.similarity is None else f" ({self.similarity:.3f})")


@dataclass(frozen=True)
class Enrolment:
    name: str
    image: ImageSource
    face: Face | None = None
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        found = self.face.to_json() if self.face else {}
        return {"name": self.name, "box": found.get("box"), "quality": found.get("quality")}


class Gallery:
    """One SQLite file, bound to the model that first enrols in it. Safe to share between threads and processes.

    `far` is the share of strangers that may be taken for someone, whatever the gallery's size.
    """

    def __init__(
        self,
        path: PathLike,
        pipeline: Pipeline | None = None,
        *,
        far: float = DEFAULT_FAR,
        create: bool = True,
    ) -> None:
        if not 0 < far <= MAX_FAR:
            raise FacekitError(f"the false-match rate is {far}; it must be above 0 and at most {MAX_FAR}")
        self.pipeline, self.far = pipeline or Pipeline(), far
        self._store = GalleryStore(path, create)
        self._index = GalleryIndex()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._store.close()

    def people(self) -> dict[str, int]:
        """Each name, with its number of photos."""
        with self._store.transaction() as database:
            return dict(database.execute("SELECT name, count(*) FROM faces GROUP BY name ORDER BY name"))

    def remove(self, *names: str) -> None:
        """Erase people from the file: all of them or, if one is unknown, none."""
        with self._store.transaction(write=True) as database:
            for name in dict.fromkeys(map(_normal, names)):
                self._index.forget()
                if not database.execute("DELETE FROM faces WHERE name = ?", (name,)).rowcount:
                    raise FacekitError(f"{self._store.path}: nobody is enrolled as {name!r}")
        self._store.compact()

    def enroll(self, name: str, *images: ImageSource, replace: bool = False, aligned: bool = False) -> None:
        """Add photos of one person: all of them or, if one is unusable, none."""
        self._write([self._row(name, image, aligned)[1] for image in images], replace)

    def enroll_all(
        self, photos: Sequence[tuple[str, ImageSource]], replace: bool = False, aligned: bool = False
    ) -> list[Enrolment]:
        """Add (name, photo) pairs in one transaction, leaving out those that are unusable."""
        with self._store.transaction() as database:
            self._check_model(database)
        self.pipeline.load(aligned)
        results, rows = [], []
        for (name, image), found in progress(
            self.pipeline.each(lambda pair: self._row(*pair, aligned), photos), "Enrolling", len(photos)
        ):
            if isinstance(found, FacekitError):
                results.append(Enrolment(name, image, error=str(found)))
            else:
                results.append(Enrolment(name, image, found[0]))
                rows.append(found[1])
        self._write(rows, replace)
        return results

    def add_embeddings(self, names: Iterable[str], embeddings: np.ndarray) -> None:
        """Enrol unit vectors that this gallery's model made. With no photos, they cannot move to another model."""
        self._write(
            (
                _row(name, None, row.tobytes(), False, row)
                for name, row in zip(names, self._checked(embeddings), strict=True)
            ),
            False,
        )

    def identify(self, image: ImageSource) -> list[tuple[Face, Match]]:
        faces, embeddings = self.pipeline.embed(image)
        return list(zip(faces, self.match(faces, embeddings), strict=True))

    def match(self, faces: Sequence[Face], embeddings: np.ndarray) -> list[Match]:
        """Like `search`, but a face that cannot be judged gets no name."""
        return [
            changed(match, name=None if face.problem else match.name, quality=face.quality, problem=face.problem)
            for face, match in zip(faces, self.search(embeddings), strict=True)
        ]

    def describe_threshold(self) -> str:
        threshold, extrapolated = self.threshold()
        return (
            f"Threshold {threshold:.3f}{' (extrapolated)' * extrapolated}: about {self.far:.0%} of strangers get a name"
        )

    def search(self, embeddings: np.ndarray) -> list[Match]:
        """The exact nearest enrolled face to each row, if it is near enough."""
        queries = self._checked(embeddings)
        names, enrolled = self._contents()
        if not len(enrolled):
            return [Match(None, None)] * len(queries)
        threshold, matches = self.threshold()[0], []
        step = max(1, MAX_SCORES // len(enrolled))
        for start in range(0, len(queries), step):
            for scores in queries[start : start + step] @ enrolled.T:
                nearest = int(scores.argmax())
                matches.append(Match(names[nearest] if scores[nearest] >= threshold else None, float(scores[nearest])))
        return matches

    def threshold(self) -> tuple[float, bool]:
        """The similarity that a match needs now, and whether that lies beyond what calibration measured."""
        model = self.pipeline.embedder.model
        calibration = model.card.require_calibration(model.source)
        # A stranger has a chance against each enrolled face.
        return calibration.threshold_at(min(calibration.far, self.far / max(len(self._contents()[1]), 1)))

    def migrate(self, photos: PathLike | None = None) -> int:
        """Embed every face again with this pipeline's model. `photos` is searched for files that have moved."""
        self.pipeline.load(aligned=True)
        moved = {_digest(read_bytes(path, MAX_FILE_BYTES)): path for path in find_files([photos] if photos else [])}
        with self._store.transaction(write=True) as database:
            faces = database.execute("SELECT name, photo, digest, aligned FROM faces ORDER BY id").fetchall()
            self.pipeline.load(all(aligned for *_, aligned in faces))

            def again(face: tuple[str, bytes | None, str, bool]) -> tuple[object, ...]:
                name, photo, digest, aligned = face
                if not (path := moved.get(digest) or (photo and os.fsdecode(photo))):
                    raise FacekitError("was enrolled without a file")
                row = self._row(name, path, aligned)[1]
                if row[2] != digest:
                    raise FacekitError(f"{path}: has changed")
                return row

            results = list(progress(self.pipeline.each(again, faces), "Embedding", len(faces)))
            if problems := [f"{face[0]}: {row}" for face, row in results if isinstance(row, FacekitError)]:
                raise FacekitError(
                    f"{self._store.path}: unchanged, as {len(problems)} of {len(faces)} photos are unusable "
                    f"({'; '.join(problems[:3])}). Give --photos DIR if they moved, or enrol those people anew"
                )
            self._index.forget()
            database.execute("DELETE FROM faces")
            database.execute("DELETE FROM model")
            self._insert(database, (row for _, row in results))
        return len(faces)

    def _row(self, name: str, image: ImageSource, aligned: bool) -> tuple[Face | None, tuple[object, ...]]:
        face, embedding = self.pipeline.embed_subject(image, aligned)
        if isinstance(image, str | os.PathLike):
            return face, _row(
                name,
                os.fsencode(os.path.abspath(image)),
                read_bytes(image, MAX_FILE_BYTES),
                aligned,
                embedding,
            )
        return face, _row(name, None, image if isinstance(image, bytes) else image.tobytes(), aligned, embedding)

    def _write(self, rows: Iterable[tuple[object, ...]], replace: bool) -> None:
        with self._store.transaction(write=True) as database:
            if replace:
                rows = list(rows)
                self._index.forget()
                database.executemany("DELETE FROM faces WHERE name = ?", {row[:1] for row in rows})
            self._insert(database, rows)
        if replace:
            self._store.compact()

    def _insert(self, database: sqlite3.Connection, rows: Iterable[object]) -> None:
        if not self._check_model(database):
            model = self.pipeline.embedder.model
            database.execute("INSERT INTO model VALUES (?, ?)", (model.fingerprint, model.card.name))
        database.executemany("INSERT OR REPLACE INTO faces VALUES (NULL, ?, ?, ?, ?, ?)", rows)  # type: ignore[arg-type]

    def _check_model(self, database: sqlite3.Connection) -> bool:
        """Whether the file is bound to a model yet."""
        model = self.pipeline.embedder.model
        bound = database.execute("SELECT fingerprint, name FROM model").fetchone()
        if bound and bound[0] != model.fingerprint:
            raise FacekitError(
                f"{self._store.path}: was enrolled with {bound[1]} ({bound[0][:8]}), not {model.card.name} "
                f"({model.fingerprint[:8]}); `facekit gallery migrate` moves it"
            )
        return bool(bound)

    def _contents(self) -> tuple[list[str], np.ndarray]:
        with self._store.transaction() as database:
            self._check_model(database)
            return self._index.current(database, self.pipeline.embedder.dimension)

    def _checked(self, embeddings: np.ndarray) -> np.ndarray:
        rows, size = np.atleast_2d(np.asarray(embeddings, "<f4")), self.pipeline.embedder.dimension
        if rows.shape[1:] != (size,) or not (np.abs(np.einsum("ij,ij->i", rows, rows) - 1) < 0.01).all():
            raise FacekitError(f"embeddings must be unit vectors of {size} values, as `Pipeline.embed` gives them")
        return rows


def _normal(name: str) -> str:
    """macOS spells accents in folder names differently from a keyboard."""
    if not name.strip() or not all(unicodedata.category(letter) not in ("Cc", "Cs") for letter in name):
        raise FacekitError(f"{name!r} cannot be a person's name")
    return unicodedata.normalize("NFC", name.strip())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _row(name: str, photo: bytes | None, content: bytes, aligned: bool, embedding: np.ndarray) -> tuple[object, ...]:
    return _normal(name), photo, _digest(content), aligned, embedding.astype("<f4").tobytes()
