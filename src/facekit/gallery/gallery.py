"""1:N recognition against enrolled people."""

import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace as changed
from typing import Self

import numpy as np

from facekit.core.calibration import MAX_FAR, Calibration, one_in
from facekit.core.errors import FacekitError, UnknownPersonError
from facekit.core.face import Face
from facekit.core.files import PathLike, read_bytes
from facekit.core.folders import find_files
from facekit.core.image import MAX_FILE_BYTES, ImageSource, name_of
from facekit.core.parallel import progress
from facekit.evaluation.label_errors import COPY
from facekit.gallery.binding import bind, calibrations_for
from facekit.gallery.enrolment import Enrolment, Offer, Row, digest_of, normal_name
from facekit.gallery.index import GalleryIndex
from facekit.gallery.own_calibration import LEAST_PEOPLE, OwnCalibration
from facekit.gallery.store import GalleryStore, erase
from facekit.inference.matching import DEFAULT_FAR, Enrolled, Match, Rule
from facekit.inference.pipeline import Pipeline
from facekit.inference.scan import Scan

# A photo is unlike a person's others if this share of strangers would be as like them.
UNLIKE_RATE = 0.01
FACES_AT_ONCE = 32


class Gallery:
    """Enrolled people, in one SQLite file that threads and processes may share.

    Args:
        path: The file. It is bound to the model that first enrols in it, and to models made from that one.
        pipeline: Default: `Pipeline()`.
        far: The share of strangers that may be given a name, whatever the gallery's size.
        create: Whether a missing file is made, or is an error.

    Example:

        with Gallery("people.db") as gallery:
            gallery.enroll("Ann", "ann.jpg")
            names = [match.name for face, match in gallery.identify("party.jpg")]
    """

    def __init__(
        self, path: PathLike, pipeline: Pipeline | None = None, *, far: float = DEFAULT_FAR, create: bool = True
    ) -> None:
        if not 0 < far <= MAX_FAR:
            raise FacekitError(f"the false-match rate is {far}; it must be above 0 and at most {MAX_FAR}")
        self.pipeline, self.far = pipeline or Pipeline(), far
        self._store = GalleryStore(path, create)
        self._index, self._own = GalleryIndex(), OwnCalibration()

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
            for name in dict.fromkeys(map(normal_name, names)):
                if not erase(database, name):
                    raise UnknownPersonError(f"{self._store.path}: nobody is enrolled as {name!r}")
        self._store.compact()

    def enroll(
        self, name: str, *images: ImageSource, replace: bool = False, aligned: bool = False, force: bool = False
    ) -> list[Enrolment]:
        """Add photos of one person: all of them or, if one is refused, none.

        A photo that is there under another name, or is unlike the person's others, is refused unless `force` is set.
        """
        offered = [_offered(self.pipeline, name, image, aligned) for image in images]
        return self._enroll(offered, replace, force, all_or_none=True)

    def enroll_all(
        self,
        photos: Sequence[tuple[str, ImageSource]],
        replace: bool = False,
        aligned: bool = False,
        force: bool = False,
        guessed: Collection[str] = (),
    ) -> list[Enrolment]:
        """Add (name, photo) pairs in one transaction, leaving out those that are refused.

        A name in `guessed` may be a folder's and not a person's, so it is used only if all its photos look alike.
        """
        pipeline = self.pipeline.sized_for(len(photos))
        with self._store.transaction() as database:
            calibrations_for(database, pipeline.embedder.model, self._store.path)
        pipeline.load(aligned)
        attempts = pipeline.each(lambda pair: _offered(pipeline, *pair, aligned), photos)
        results = list(progress(attempts, "Enrolling", len(photos)))
        usable = [found for _, found in results if not isinstance(found, FacekitError)]
        done = iter(self._enroll(usable, replace, force, guessed=guessed))
        return [Enrolment(*pair, error=str(x)) if isinstance(x, FacekitError) else next(done) for pair, x in results]

    def add_embeddings(self, names: Iterable[str], embeddings: np.ndarray) -> None:
        """Enrol unit vectors that this gallery's model made. With no photos, they cannot move to another model."""
        named = zip(names, self._checked(embeddings), strict=True)
        with self._store.transaction(write=True) as database:
            self._insert(database, (Row.of(name, None, row.tobytes(), False, row, 1.0) for name, row in named))

    def identify(self, image: ImageSource) -> list[tuple[Face, Match]]:
        faces, embeddings = self.pipeline.embed(image)
        return list(zip(faces, self.match(faces, embeddings), strict=True))

    def match(self, faces: Sequence[Face], embeddings: np.ndarray) -> list[Match]:
        """The exact nearest enrolled face to each, if it is near enough. A face that cannot be judged gets no name."""
        return self._match(faces, self._checked(embeddings))

    def search(self, embeddings: np.ndarray) -> list[Match]:
        """Like `match`, for vectors whose faces are not at hand. It cannot see blur or size, so prefer `match`."""
        queries = self._checked(embeddings)
        return self._match(self.pipeline.embedder.judge.without_picture(queries), queries)

    def match_scans(self, scans: Iterable[Scan]) -> Iterator[tuple[Scan, list[Match]]]:
        """Several photos are searched together, since a large gallery costs most to read. Frames never wait."""
        waiting: list[Scan] = []
        for scan in scans:
            waiting.append(scan)
            if scan.frame is not None or sum(len(x.faces) or 1 for x in waiting) >= FACES_AT_ONCE:
                yield from self._match_together(waiting)
                waiting = []
        yield from self._match_together(waiting)

    def threshold(self) -> tuple[float, bool]:
        """The least similarity that a match needs now, and whether that lies beyond what calibration measured."""
        return self._rule(*self._contents()).threshold()

    def describe_threshold(self) -> str:
        rule = self._rule(*self._contents())
        (threshold, extrapolated), origin = rule.threshold(), rule.calibration.origin
        return (
            f"The threshold for {rule.faces:,} enrolled faces is {threshold:.3f}, which names about "
            f"{one_in(rule.pair_rate * max(rule.faces, 1))} strangers."
            + f" It was measured {origin}." * bool(origin)
            + " That rate is extrapolated: `facekit calibrate` on more people would measure it." * extrapolated
        )

    def migrate(self, photos: PathLike | None = None) -> int:
        """Embed every face again with this pipeline's model. `photos` is searched for files that have moved."""
        self.pipeline.load(aligned=True)
        moved = {digest_of(read_bytes(path, MAX_FILE_BYTES)): path for path in find_files([photos] if photos else [])}
        with self._store.transaction(write=True) as database:
            faces = database.execute("SELECT name, photo, digest, aligned FROM faces ORDER BY id").fetchall()
            pipeline = self.pipeline.sized_for(len(faces))
            pipeline.load(all(aligned for *_, aligned in faces))

            def again(face: tuple[str, bytes | None, str, bool]) -> Row:
                name, photo, digest, aligned = face
                if not (path := moved.get(digest) or (photo and os.fsdecode(photo))):
                    raise FacekitError("was enrolled without a file")
                row = _offered(pipeline, name, path, aligned)[1]
                if row.digest != digest:
                    raise FacekitError(f"{path}: has changed")
                return row

            results = list(progress(pipeline.each(again, faces), "Embedding", len(faces)))
            if problems := [f"{face[0]}: {row}" for face, row in results if isinstance(row, FacekitError)]:
                raise FacekitError(
                    f"{self._store.path}: unchanged, as {len(problems)} of {len(faces)} photos are unusable "
                    f"({'; '.join(problems[:3])}). Give --photos DIR if they moved, or enrol those people anew"
                )
            erase(database)
            database.execute("DELETE FROM model")
            self._insert(database, (row for _, row in results if isinstance(row, Row)))
        return len(faces)

    def _enroll(
        self,
        offered: list[tuple[Enrolment, Row]],
        replace: bool,
        force: bool,
        all_or_none: bool = False,
        guessed: Collection[str] = (),
    ) -> list[Enrolment]:
        rows, erased = [row for _, row in offered], 0
        if checked := rows and not force:
            # Outside the write, which would keep other processes waiting while a large gallery is first read.
            self._contents()
        with self._store.transaction(write=True) as database:
            errors = self._objections(database, offered, replace, guessed) if checked else {}
            if errors and all_or_none:
                raise FacekitError(errors[min(errors)])
            accepted = [row for index, row in enumerate(rows) if index not in errors]
            if replace:
                erased = sum(erase(database, name) for name in {row.name for row in accepted})
            if accepted:
                self._insert(database, accepted)
        if erased:
            self._store.compact()
        return [changed(x, face=None, error=errors[i]) if i in errors else x for i, (x, _) in enumerate(offered)]

    def _objections(
        self,
        database: sqlite3.Connection,
        offered: list[tuple[Enrolment, Row]],
        replace: bool,
        guessed: Collection[str],
    ) -> dict[int, str]:
        rows, (enrolled, calibrations) = [row for _, row in offered], self._read(database)
        offer = Offer(rows, database, enrolled, {row.name for row in rows} if replace else ())
        known = [x for x in calibrations if x] or list(filter(None, [self._own.of(enrolled)]))
        unlike = min((x.threshold_at(max(UNLIKE_RATE, x.far))[0] for x in known), default=None)
        unlike = unlike or self.pipeline.embedder.model.card.published_threshold
        copy = max([COPY, *((1 + x.threshold) / 2 for x in known)])
        return offer.objections([name_of(x.image) for x, _ in offered], unlike, copy, guessed)

    def _insert(self, database: sqlite3.Connection, rows: Iterable[Row]) -> None:
        bind(database, self.pipeline.embedder.model, self._store.path)
        database.executemany(
            "INSERT INTO faces VALUES (NULL, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (name, digest) DO UPDATE SET photo = coalesce(excluded.photo, photo)",
            rows,
        )

    def _match(self, faces: Sequence[Face], queries: np.ndarray) -> list[Match]:
        enrolled, calibrations = self._contents()
        if not len(enrolled):
            return [Match(None, None, None, face.quality, face.problem) for face in faces]
        return self._rule(enrolled, calibrations).match(faces, queries, enrolled)

    def _match_together(self, scans: list[Scan]) -> Iterator[tuple[Scan, list[Match]]]:
        faces, vectors = [x for scan in scans for x in scan.faces], [scan.embeddings for scan in scans if scan.faces]
        matches = iter(self.match(faces, np.concatenate(vectors)) if faces else ())
        return ((scan, [next(matches) for _ in scan.faces]) for scan in scans)

    def _contents(self) -> tuple[Enrolled, list[Calibration | None]]:
        with self._store.transaction() as database:
            return self._read(database)

    def _read(self, database: sqlite3.Connection) -> tuple[Enrolled, list[Calibration | None]]:
        """The faces, and the calibration against each model that enrolled some, where there is one."""
        embedder = self.pipeline.embedder
        found = calibrations_for(database, embedder.model, self._store.path) or [None]
        return self._index.current(database, embedder.dimension), [x or embedder.model.card.calibration for x in found]

    def _rule(self, enrolled: Enrolled, calibrations: list[Calibration | None]) -> Rule:
        """The strictest, where several models have enrolled."""
        rules = []
        for calibration in calibrations:
            if not (calibration := calibration or self._own.of(enrolled)):
                model = self.pipeline.embedder.model
                raise FacekitError(f"{model.card.lack_of_calibration(model.source)}, or enrol {LEAST_PEOPLE} people")
            rules.append(Rule(calibration, self.far, len(enrolled)))
        return rules[0] if len(rules) == 1 else max(rules, key=Rule.threshold)

    def _checked(self, embeddings: np.ndarray) -> np.ndarray:
        rows, size = np.atleast_2d(np.asarray(embeddings, "<f4")), self.pipeline.embedder.dimension
        if rows.shape[1:] != (size,) or not (np.abs(np.einsum("ij,ij->i", rows, rows) - 1) < 0.01).all():
            raise FacekitError(f"embeddings must be unit vectors of {size} values, as `Pipeline.embed` gives them")
        return rows


def _offered(pipeline: Pipeline, name: str, image: ImageSource, aligned: bool) -> tuple[Enrolment, Row]:
    face, embedding = pipeline.judge_subject(image, aligned)
    if isinstance(image, str | os.PathLike):
        path, content = os.fspath(image), read_bytes(image, MAX_FILE_BYTES)
    else:
        path, content = None, image if isinstance(image, bytes) else image.tobytes()
    row = Row.of(name, path, content, aligned, embedding, face.quality or 1.0)
    return Enrolment(name, image, None if aligned else face, quality=face.quality), row
