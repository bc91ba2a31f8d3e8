"""What is wrong with a set, and what is left of it without that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from facekit.core.neighbours import components, pair_products
from facekit.evaluation.label_audit import (
    POSSIBLE,
    SURE,
    Misplaced,
    SamePerson,
    bars_for,
    find_copies,
    find_misplaced,
    find_same_people,
    person_means,
)
from facekit.evaluation.label_errors import Bars
from facekit.jobs.audit.reading import Subjects


@dataclass(frozen=True)
class Findings:
    """Photos and people are numbers in `subjects`, except that the second of each `shared` pair is one in `test`."""

    subjects: Subjects
    test: Subjects | None
    # In each group the best photo comes first.
    copies: list[np.ndarray]
    misplaced: list[Misplaced]
    same_people: list[SamePerson]
    shared: list[SamePerson]

    @classmethod
    def of(cls, subjects: Subjects, test: Subjects | None, expected: float) -> "Findings":
        embeddings, labels = subjects.embeddings, subjects.labels
        bars, possible = (bars_for(embeddings, labels, expected, risk) for risk in (SURE, POSSIBLE))
        qualities = np.array([face.quality or 0 for face in subjects.faces])
        copies = [x[np.argsort(-qualities[x], kind="stable")] for x in find_copies(embeddings, bars)]
        # Copies of a wrong photo must not outvote the right ones.
        voting = np.ones(len(labels), bool)
        for photos in copies:
            voting[np.delete(photos, np.unique(labels[photos], return_index=True)[1])] = False
        places = np.flatnonzero(voting)
        found = find_misplaced(embeddings[places], labels[places], bars)
        misplaced = [replace(x, photo=int(places[x.photo])) for x in found]
        voting[[x.photo for x in misplaced]] = False
        same_people = find_same_people(embeddings[voting], labels[voting], bars, possible)
        # Losing a lookalike from a training set costs less than scoring on someone who is in it.
        shared = _shared(subjects, voting, test, possible) if test and test.paths else []
        copies.sort(key=lambda photos: -len(set(labels[photos])))
        return cls(subjects, test, copies, misplaced, same_people, shared)

    def cleaned(self) -> Iterator[tuple[str, str]]:
        """The photos to keep, and their people. Two names of one person become the one that has more photos."""
        labels, names = self.subjects.labels, self.subjects.names
        kept = np.ones(len(labels), bool)
        kept[[x.photo for x in self.misplaced]] = False
        for photos in self.copies:
            wrong = np.isin(labels[photos], labels[photos[~kept[photos]]])
            kept[photos] = False
            kept[photos[~wrong][:1]] = True
        pairs = np.array([x.people for x in self.same_people if x.sure], int).reshape(-1, 2)
        person = components(pairs[:, 0], pairs[:, 1], len(names))
        kept &= ~np.isin(person[labels], person[[x.people[0] for x in self.shared]])
        name_of = {person[label]: names[label] for label in np.argsort(-np.bincount(labels), kind="stable")[::-1]}
        return ((self.subjects.paths[x], name_of[person[labels[x]]]) for x in np.flatnonzero(kept))

    def to_json(self) -> dict[str, Any]:
        paths, people, names = self.subjects.paths, self.subjects.people, self.subjects.names
        test_names = self.test.names if self.test else []
        return {
            "photos": len(paths) + len(self.subjects.unusable),
            "people": len(names),
            "duplicates": [
                {"paths": [paths[x] for x in photos], "names": [people[x] for x in photos]} for photos in self.copies
            ],
            "same_person": [
                {"names": [names[person] for person in x.people], "similarity": round(x.similarity, 3), "sure": x.sure}
                for x in self.same_people
            ],
            "wrong_folder": [
                {
                    "path": paths[x.photo],
                    "name": people[x.photo],
                    "similarity": round(x.similarity, 3),
                    "looks_like": None if x.home is None else names[x.home],
                    "undecided": x.undecided,
                }
                for x in self.misplaced
            ],
            "unusable": [{"path": x.path, "reason": x.reason} for x in self.subjects.unusable],
            "shared": [
                {"name": names[x.people[0]], "test_name": test_names[x.people[1]], "similarity": round(x.similarity, 3)}
                for x in self.shared
            ],
        }

    def summary(self) -> list[str]:
        subjects = self.subjects
        across = sum(len(set(subjects.labels[photos])) > 1 for photos in self.copies)
        sure = sum(x.sure for x in self.same_people)
        lines = [
            f"Photos: {len(subjects.paths) + len(subjects.unusable):,}, under {len(subjects.names):,} names",
            f"Pictures with duplicates: {len(self.copies):,}, of which {across:,} are under several names",
            f"Pairs of names that are one person: {sure:,}, and {len(self.same_people) - sure:,} more that may be",
            f"Photos in the wrong folder: {len(self.misplaced):,}",
            f"Unusable photos: {len(subjects.unusable):,}",
        ]
        if self.test:
            lines.append(
                f"People shared with the test set: {len(self.shared):,} "
                f"({len(self.test.paths):,} of its photos compared, {len(self.test.unusable):,} unusable)"
            )
        return lines


def _shared(subjects: Subjects, sound: np.ndarray, test: Subjects, bars: Bars) -> list[SamePerson]:
    """For each person who is also in the test set, the nearest person there."""
    count, own = len(subjects.names), int(sound.sum())
    embeddings = np.concatenate([subjects.embeddings[sound], test.embeddings])
    labels = np.concatenate([subjects.labels[sound], test.labels + count])
    # A common name or a common photo needs less evidence from the rest of the faces.
    numbers = {name: count + number for number, name in enumerate(test.names)}
    hints = [(number, numbers[name]) for number, name in enumerate(subjects.names) if name in numbers]
    hints += [(a, labels[x[-1]]) for x in find_copies(embeddings, bars) if x[-1] >= own for a in labels[x[x < own]]]
    first, second = np.array(hints, int).reshape(-1, 2).T
    similarities = pair_products(person_means(embeddings, labels), first, second).tolist()
    found = find_same_people(embeddings, labels, bars, bars)
    found += [SamePerson(x, score) for x, score in zip(hints, similarities, strict=True) if score >= bars.ordinary]
    best = {x.people[0]: x for x in sorted(found, key=lambda x: x.similarity) if x.people[0] < count <= x.people[1]}
    return [SamePerson((int(a), int(x.people[1]) - count), x.similarity) for a, x in sorted(best.items())]
