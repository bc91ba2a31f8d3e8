"""The findings as rows of faces."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from facekit.core.files import PathLike
from facekit.evaluation.face_page import Row, Section, Tile, write_face_page
from facekit.evaluation.label_audit import Misplaced, SamePerson, members
from facekit.jobs.audit.findings import Findings
from facekit.jobs.audit.reading import Subjects, Unusable

Finding = TypeVar("Finding")
ROWS, FACES_EACH, COPIES_EACH = 300, 3, 8


class _Faces:
    def __init__(self, subjects: Subjects, misplaced: Sequence[Misplaced] = ()) -> None:
        self.subjects, self._photos = subjects, members(subjects.labels)
        self._wrong = {x.photo for x in misplaced}

    def tile(self, photo: int, marked: bool = False) -> Tile:
        path, person = self.subjects.paths[photo], self.subjects.people[photo]
        file = os.path.basename(path)
        # In a flat test set, each photo is a person of its own.
        caption = file if person == path or file.startswith(person) else f"{person}/{file}"
        return Tile(path, self.subjects.faces[photo], caption, marked)

    def of(self, person: int, marked: bool = False, but: int = -1) -> list[Tile]:
        """A few of a person's photos: sound ones, if there are any."""
        photos = [x for x in self._photos[person].tolist() if x != but]
        return [self.tile(x, marked) for x in ([x for x in photos if x not in self._wrong] or photos)[:FACES_EACH]]


def write_audit_page(path: PathLike, title: str, findings: Findings) -> None:
    subjects, names = findings.subjects, findings.subjects.names
    faces = _Faces(subjects, findings.misplaced)
    test_faces = _Faces(findings.test) if findings.test else faces

    def copies(photos: np.ndarray) -> Row:
        owners = " and ".join(dict.fromkeys(subjects.people[x] for x in photos[:COPIES_EACH]))
        return Row(f"{owners}: {len(photos):,} copies", [faces.tile(x) for x in photos[:COPIES_EACH]])

    def pair(found: SamePerson, others: _Faces = faces) -> Row:
        a, b = found.people
        heading = f"{names[a]} and {others.subjects.names[b]} ({found.similarity:.2f})"
        return Row(heading, faces.of(a) + others.of(b, marked=True))

    def misplaced(found: Misplaced) -> Row:
        own, tile = subjects.labels[found.photo], faces.tile(found.photo, marked=True)
        if found.home is not None:
            heading = f"Under {names[own]}, but looks like {names[found.home]}"
            return Row(heading, [*faces.of(own, but=found.photo), tile, *faces.of(found.home)])
        heading = f"{names[own]} has no majority" if found.undecided else f"Unlike {names[own]}"
        return Row(f"{heading} ({found.similarity:.2f})", [*faces.of(own, but=found.photo), tile])

    def unusable(found: Unusable) -> Row:
        return Row(found.reason.split(";")[0], [Tile(found.path, found.face, os.path.basename(found.path))])

    sections = [
        _section(
            "Duplicates",
            "Copies of one picture, or shots taken a moment apart. The cleaned list keeps one of each.",
            findings.copies,
            copies,
        ),
        _section(
            "One person under two names",
            "The second name's photos are framed. The cleaned list gives both the name that has more photos. "
            "The number is their mean similarity. Twins can pass for one person.",
            [x for x in findings.same_people if x.sure],
            pair,
        ),
        _section(
            "Perhaps one person",
            "These may only be lookalikes, so the cleaned list keeps both names.",
            [x for x in findings.same_people if not x.sure],
            pair,
        ),
        _section(
            "Photos in the wrong folder", "The cleaned list leaves the framed ones out.", findings.misplaced, misplaced
        ),
        _section(
            "People shared with the test set",
            "The test set's photos are framed. The cleaned list leaves these people out.",
            findings.shared,
            lambda found: pair(found, test_faces),
        ),
        _section("Unusable photos", "The cleaned list leaves them out.", subjects.unusable, unusable),
    ]
    write_face_page(path, title, findings.summary(), sections)


def _section(heading: str, text: str, found: Sequence[Finding], row: Callable[[Finding], Row]) -> Section:
    more = f" Showing {ROWS} of {len(found):,}; `--json` lists them all." * (len(found) > ROWS)
    return Section(heading, text + more, [row(x) for x in found[:ROWS]])
