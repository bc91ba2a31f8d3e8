"""What a set to score on shares with the photos that a model learns from."""

import os
from dataclasses import dataclass, field
from typing import Self

from facekit.data.photo_set import PhotoSet
from facekit.evaluation.protocols import PairSet


@dataclass(frozen=True)
class Overlap:
    """Found by a person's name or a file's path, so a copy under another name goes unnoticed."""

    description: str = ""
    # Indices of the scored images.
    images: frozenset[int] = field(default_factory=frozenset)

    @classmethod
    def between(cls, trained_on: PhotoSet, scored: PairSet) -> Self:
        people = scored.people or [""] * len(scored.images)
        files = [os.path.realpath(x) if isinstance(x, str | os.PathLike) else "" for x in scored.images]
        names = {os.path.basename(file) for file in files}
        # Resolving a path is slow, and a training set may have millions.
        candidates = (x for x in trained_on.images.paths() if os.path.basename(x) in names)
        shared_files = set(map(os.path.realpath, candidates)) & set(files)
        shared_people = set(people) & set(trained_on.names)
        what, shared = ("people", shared_people) if shared_people else ("photos", shared_files)
        if not shared:
            return cls()
        # Whoever is in a shared file is shared, whatever the two sets call them.
        seen = (shared_people | {x for x, file in zip(people, files, strict=True) if file in shared_files}) - {""}
        return cls(
            f"{len(shared):,} {what} are in both {trained_on.source} and {scored.source} ({min(shared)} first)",
            frozenset(index for index, file in enumerate(files) if people[index] in seen or file in shared_files),
        )

    def __bool__(self) -> bool:
        return bool(self.images)

    def __str__(self) -> str:
        return self.description

    def rest_of(self, scored: PairSet) -> PhotoSet | None:
        """The scored photos of everybody else, if there are any and they are known to be other people."""
        others = [index for index in range(len(scored.images)) if index not in self.images]
        if not others or not scored.people:
            return None
        return PhotoSet.of(scored.source, [str(scored.images[x]) for x in others], [scored.people[x] for x in others])
