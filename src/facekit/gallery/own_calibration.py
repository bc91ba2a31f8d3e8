"""Thresholds from a gallery's own people, for a model that has none."""

from dataclasses import replace

from facekit.core.calibration import Calibration
from facekit.evaluation.calibration import calibrate_embeddings
from facekit.inference.matching import Enrolled

LEAST_PEOPLE, MOST_PEOPLE = 50, 5000
# It is measured again once the gallery has grown by this factor.
GROWTH = 1.1


class OwnCalibration:
    """Nothing is stored: it takes under a second, and a person who is erased then leaves no trace in it."""

    def __init__(self) -> None:
        self._last: tuple[Enrolled, Calibration | None] | None = None

    def of(self, enrolled: Enrolled) -> Calibration | None:
        """None while there are too few people."""
        if self._last:
            before, calibration = self._last
            # The index makes a new list of names only after an erasure.
            if before.names is enrolled.names and len(enrolled) <= len(before) * (GROWTH if calibration else 1):
                return calibration
        newest = list({name: index for index, name in enumerate(enrolled.names[: len(enrolled)])}.values())
        chosen, calibration = newest[:: -(-len(newest) // MOST_PEOPLE) or 1], None
        if len(chosen) >= LEAST_PEOPLE:
            found = calibrate_embeddings(enrolled.vectors[chosen], [enrolled.names[index] for index in chosen])
            calibration = replace(found.calibration, origin=f"on {len(chosen):,} of the gallery's own people")
        self._last = enrolled, calibration
        return calibration
