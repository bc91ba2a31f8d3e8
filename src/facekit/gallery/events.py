"""From a row for each face in each frame to a row for each appearance of a person."""

import math
from collections import deque
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from statistics import median_low
from typing import Any

import numpy as np

from facekit.core.face import Face
from facekit.core.scenes import overlaps
from facekit.gallery.appearance import SPAN_SECONDS, Appearance, Sighting
from facekit.gallery.gallery import Gallery
from facekit.inference.matching import Match
from facekit.inference.scan import Scan, timestamp_text
from facekit.inference.tracking import MIN_OVERLAP

# Whoever is out of view for longer appears anew.
ABSENCE_SECONDS = 2.0
# Too short for one person to leave a place and come back.
LAPSE_SECONDS = 0.5
# A live source cannot wait for a person to leave. A stranger waits longer, in case a better look gives a name.
NAMED_AFTER_SECONDS, UNKNOWN_AFTER_SECONDS = 1.0, 3.0


@dataclass(frozen=True)
class Event:
    path: str
    # The best face that supports the answer, and its frame.
    match: Match
    face: Face
    frame: int | None = None
    # Seconds since the video began.
    start: float | None = None
    end: float | None = None
    # The start, if the source is live.
    timestamp: datetime | None = None
    sightings: int = 1
    # Whether the person was still in view when this was reported.
    ongoing: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            **self.match.to_json(self.face),
            "start": self.start and round(self.start, 3),
            "end": self.end and round(self.end, 3),
            "timestamp": timestamp_text(self.timestamp),
            "ongoing": self.ongoing,
            "sightings": self.sightings,
            "frame": self.frame,
        }


class Events:
    """Give it one source's scans in order, then call `finish`. In a photo, each face is an event."""

    def __init__(self, gallery: Gallery) -> None:
        self._gallery = gallery
        self._open: list[Appearance] = []
        self._path = ""
        self._times: deque[float] = deque(maxlen=10)

    def add(self, scan: Scan, matches: list[Match] | None = None) -> list[Event]:
        """The events that this frame settles."""
        matches = self._gallery.match(scan.faces, scan.embeddings) if matches is None else matches
        if scan.time is None or scan.frame is None or scan.tracks is None:
            return [Event(scan.path, match, face) for face, match in zip(scan.faces, matches, strict=True)]
        self._path = scan.path
        self._times.append(scan.time)
        events = self._close(scan.time - max(ABSENCE_SECONDS, 1.5 * self._interval))
        sightings = [
            Sighting(face, match, scan.frame, scan.time, scan.timestamp, track)
            for face, match, track in zip(scan.faces, matches, scan.tracks, strict=True)
        ]
        if sightings:
            earlier = [(appearance, appearance.whole.last.time) for appearance in self._open]
            self._assign(sightings, scan.embeddings)
            for appearance, last_seen in earlier:
                if appearance.whole.last.time == scan.time and scan.time - last_seen <= LAPSE_SECONDS:
                    self._reclaim(appearance, last_seen)
            self._merge_namesakes()
        for appearance in self._open if scan.timestamp else ():
            wait = NAMED_AFTER_SECONDS if appearance.name else UNKNOWN_AFTER_SECONDS
            if appearance.run.last.time - appearance.run.first.time >= wait:
                events += self._report(appearance, ongoing=True)
        return events

    def finish(self) -> list[Event]:
        """The events of those who were still in view. Afterwards it is ready for another source."""
        events = self._close(math.inf)
        self._times.clear()
        return events

    @property
    def _interval(self) -> float:
        """How long a frame lasts, which in a time-lapse or on a slow machine is long."""
        return median_low([later - earlier for earlier, later in pairwise(self._times)] or [math.inf])

    def _assign(self, sightings: list[Sighting], embeddings: np.ndarray) -> None:
        """The likeliest pairs first, and one face for each appearance."""
        threshold = self._gallery.threshold()[0]
        likeness = np.full((len(self._open) + 1, len(sightings)), -np.inf)
        for row, appearance in zip(likeness, self._open, strict=False):
            row[:] = _likeness(appearance, sightings, embeddings, threshold)
        owners = {}
        while np.isfinite(likeness.max()):
            owner, index = divmod(int(likeness.argmax()), len(sightings))
            owners[index] = self._open[owner]
            likeness[owner] = likeness[:, index] = -np.inf
        for index, sighting in enumerate(sightings):
            alone = Appearance.of(sighting, embeddings[index])
            if index in owners:
                owners[index].absorb(alone)
            else:
                self._open.append(alone)

    def _reclaim(self, resumed: Appearance, last_seen: float) -> None:
        """An unknown face that stood in a person's place for a moment was that person, badly aligned in a turn."""
        now = resumed.whole.last
        lapses = [
            other
            for other in self._open
            if last_seen < other.whole.last.time < now.time
            and other.whole.first.time > resumed.whole.first.time
            and not other.name
            and overlaps(np.array([now.face.box]), np.array([other.whole.last.face.box]))[0, 0] >= MIN_OVERLAP
        ]
        self._open = [appearance for appearance in self._open if appearance not in lapses]
        # They are no evidence for or against a name.
        for lapse in () if resumed.name else lapses:
            resumed.absorb(lapse)

    def _merge_namesakes(self) -> None:
        """Someone who came back facing away is known for the same person only once they have a name again."""
        named: dict[str, Appearance] = {}
        kept = []
        for appearance in self._open:
            earlier = named.setdefault(name, appearance) if (name := appearance.name) else appearance
            if earlier is appearance or earlier.whole.last.time == appearance.whole.last.time:
                kept.append(appearance)
            else:
                earlier.absorb(appearance)
        self._open = kept

    def _close(self, last_seen_before: float) -> list[Event]:
        gone = [x for x in self._open if x.whole.last.time < last_seen_before]
        self._open = [x for x in self._open if x.whole.last.time >= last_seen_before]
        # Anything shorter is a flicker of the detector, or the middle of a dissolve.
        lasting = [x for x in gone if x.run.count * self._interval >= SPAN_SECONDS or len(x.best) > 2]
        return [event for appearance in lasting for event in self._report(appearance, ongoing=False)]

    def _report(self, appearance: Appearance, ongoing: bool) -> list[Event]:
        """Once, and again only if an unknown person gets a name."""
        name, run = appearance.name, appearance.run
        if name in appearance.reported or (appearance.reported and not name):
            return []
        appearance.reported.add(name)
        best = next((x for x in appearance.best if x.match.name == name), appearance.best[0])
        match = replace(best.match, name=name)
        span = (run.first.time, run.last.time, run.first.timestamp)
        return [Event(self._path, match, best.face, best.frame, *span, run.count, ongoing)]


def _likeness(
    appearance: Appearance, sightings: list[Sighting], embeddings: np.ndarray, threshold: float
) -> list[float]:
    """Each face's mean similarity to the appearance's faces; minus infinity where it cannot be that person's."""
    name, run, track = appearance.name, appearance.run, appearance.whole.last.track
    row = []
    for sighting, similarity in zip(sightings, embeddings @ run.embedding_sum / max(run.judged, 1), strict=True):
        if sighting.face.problem or not run.judged:
            fits, similarity = sighting.track == track, 0.0
        elif name and sighting.match.name:
            fits = sighting.match.name == name
        else:
            # A face that has been followed may turn further away than one that has just come.
            fits = similarity >= (threshold / 2 if sighting.track == track else threshold)
        row.append(similarity if fits else -math.inf)
    return row
