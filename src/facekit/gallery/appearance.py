"""The faces of one person during one stay in view, and who that person is."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from facekit.core.face import Face
from facekit.inference.matching import Match

# The name is decided on this many faces. Neighbouring frames err alike, so each span of time gives at most one.
BEST_FACES, SPAN_SECONDS = 5, 0.2


@dataclass(frozen=True)
class Sighting:
    """One face in one frame."""

    face: Face
    match: Match
    frame: int
    time: float
    timestamp: datetime | None
    track: int

    @property
    def merit(self) -> tuple[bool, float]:
        """Never the similarity: choosing by it would give a stranger the luckiest of many tries."""
        quality = 1.0 if self.face.quality is None else self.face.quality
        return not self.face.problem, quality * self.face.score


@dataclass
class Run:
    """Some of an appearance's faces."""

    first: Sighting
    last: Sighting
    count: int
    # Of the faces that could be judged.
    embedding_sum: np.ndarray
    judged: int

    def __add__(self, other: "Run") -> "Run":
        return Run(
            min(self.first, other.first, key=lambda x: x.time),
            max(self.last, other.last, key=lambda x: x.time),
            self.count + other.count,
            self.embedding_sum + other.embedding_sum,
            self.judged + other.judged,
        )


@dataclass(eq=False)
class Appearance:
    whole: Run
    # The faces that earned each name by themselves.
    by_name: dict[str, Run]
    best: list[Sighting]
    # The answers that have been given for it.
    reported: set[str | None] = field(default_factory=set)

    @classmethod
    def of(cls, sighting: Sighting, embedding: np.ndarray) -> "Appearance":
        judged = not sighting.face.problem
        run = Run(sighting, sighting, 1, embedding * judged, judged)
        return cls(run, {sighting.match.name: run} if sighting.match.name else {}, [sighting])

    def absorb(self, other: "Appearance") -> None:
        self.whole += other.whole
        for name, run in other.by_name.items():
            self.by_name[name] = self.by_name[name] + run if name in self.by_name else run
        spans: dict[float, Sighting] = {}
        for sighting in sorted(self.best + other.best, key=lambda x: x.merit, reverse=True):
            spans.setdefault(sighting.time // SPAN_SECONDS, sighting)
        self.best = list(spans.values())[:BEST_FACES]
        self.reported |= other.reported

    @property
    def name(self) -> str | None:
        """What more than half of its best faces say."""
        votes = Counter(sighting.match.name for sighting in self.best if not sighting.face.problem)
        return next((name for name, count in votes.items() if 2 * count > votes.total()), None)

    @property
    def run(self) -> Run:
        """A named person is only where a face earned the name, whoever else came to stand there."""
        return self.by_name[name] if (name := self.name) else self.whole
