"""From embeddings of known people to thresholds with a stated false-accept rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from facekit.core.calibration import CROWD_WEIGHT, MAX_FAR, Calibration, Crowds
from facekit.core.errors import CalibrationError, FacekitError
from facekit.evaluation.crowds import learn_crowds, ordinary_level
from facekit.evaluation.impostors import Impostors, people_for, spread_over_people
from facekit.evaluation.label_errors import LabelError, find_label_errors

PREFERRED_FAR = 1e-4
# The first is there so that even a few people give two points, from which a gallery's rate is extrapolated.
RATES = (0.3, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
MAX_PHOTOS = 16_000
# With fewer pairs of people than this behind a rate, label errors too mild to be found could set its threshold.
_STEADY_PAIRS = 100


@dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    # Left out of the calibration. Their photos are places in the embeddings that were given.
    label_errors: list[LabelError]


def rate_for(people: int, far: float | None) -> float:
    """With no rate asked for, the strictest that the people support, down to 1e-4."""
    if far is None:
        far = min((x for x in RATES if PREFERRED_FAR <= x <= MAX_FAR and people >= people_for(x)), default=MAX_FAR)
    if not 0 < far <= MAX_FAR:
        raise FacekitError(f"the false-accept rate is {far:g}; it must be above 0 and at most {MAX_FAR}")
    if people < people_for(far):
        raise CalibrationError(
            f"a false-accept rate of {far:g} needs {people_for(far):,} people, and there are {people:,}; one photo "
            f"of each is enough. Add people{' or ask for a higher rate' * (far < MAX_FAR)}"
        )
    return far


def calibrate_embeddings(
    embeddings: np.ndarray,
    people: Sequence[object],
    far: float | None = None,
    *,
    degraded: tuple[np.ndarray, np.ndarray] | None = None,
    crowds: Crowds | None = None,
    learn: bool = True,
    against: np.ndarray | None = None,
) -> Calibrated:
    """Thresholds for these unit vectors.

    Args:
        degraded: The embeddings of spoilt copies of some photos, and which photos. They only help to find crowds.
        crowds: Those of a model in the same space, to use and not to learn.
        learn: Whether to find crowds, if none are given.
        against: The same photos by another model, if that is what `embeddings` will be compared with.
    """
    everyone = np.unique(np.asarray(people), return_inverse=True)[1]
    chosen = spread_over_people(everyone, MAX_PHOTOS)
    rows, labels = embeddings[chosen], everyone[chosen]
    far = rate_for(len(set(labels.tolist())), far)
    rises = None
    if crowds:
        crowds = replace(crowds, level=ordinary_level((rows @ crowds.means.T).max(1)))
        rises = np.sqrt(CROWD_WEIGHT * crowds.excess(rows))
    elif learn:
        copies, originals = degraded or (rows[:0], chosen[:0])
        crowds, rises = learn_crowds(rows, labels, copies, everyone[originals])
    impostors = Impostors.of(rows, rows if against is None else against[chosen], labels, rises)
    errors = find_label_errors(impostors, rows)
    honest = impostors.without([(labels[x.photos[0]], labels[x.photos[1]]) for x in errors])
    if not len(honest.scores):
        raise CalibrationError(
            "every photo has the same embedding: they are copies, or the model's input scaling is wrong"
        )
    calibration = Calibration(
        far, _thresholds(honest, far), honest.people, honest.photo_pairs, honest.range_at(far), crowds
    )
    return Calibrated(calibration, [replace(x, photos=tuple(chosen[list(x.photos)].tolist())) for x in errors])


def _thresholds(impostors: Impostors, far: float) -> dict[str, float]:
    thresholds: dict[str, float] = {}
    for rate in sorted({far, *filter(impostors.supports, RATES)}, reverse=True):
        value = impostors.threshold_at(rate)
        if rate < min(far, PREFERRED_FAR) and rate * impostors.person_pairs < _STEADY_PAIRS:
            # Real tails stay under the line through the commoner rates, so what lies above it is not strangers.
            value = min(value, Calibration(far, thresholds, 0, 0).threshold_at(rate)[0])
        thresholds[f"{rate:g}"] = max(value, *thresholds.values(), -math.inf)
    return thresholds
