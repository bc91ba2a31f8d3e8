"""How alike different people look to a recogniser, measured on the unlabelled faces themselves."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from scipy.special import ndtri

from facekit.core.card import ModelCard

SAMPLE = 3000
# The share of strangers, nearest to a face, by which its likeness to others is judged.
NEAREST_SHARE = 0.02
# How far a face's own bar follows its likeness to others.
LOCAL_WEIGHT = 1.5
# With this many people in the sample, what is measured counts as much as what was expected.
EVEN_PEOPLE = 12
# The spread of strangers' scores for a recogniser of which nothing is known. Published ones have 0.08 to 0.11.
USUAL_SPREAD = 0.11
# Cutting the sample this many spreads above the strangers' mean leaves few people in two groups.
LENIENT = 2.75
_BLOCK = 2048


@dataclass(frozen=True)
class Strangers:
    """Two strangers' similarity is about normal, around the mean of their two `levels`."""

    # One for each face. Blurred faces, and those of a well-represented kind of people, resemble more strangers.
    levels: np.ndarray
    spread: float


def expected_spread(card: ModelCard) -> float:
    """That of a normal curve around 0 which has the card's false-accept rate at its threshold."""
    if card.calibration and card.calibration.threshold > 0:
        return card.calibration.threshold / -float(ndtri(card.calibration.far))
    return USUAL_SPREAD


def measure_strangers(vectors: np.ndarray, expected: float) -> Strangers:
    """An album of few people has few strangers to measure, and relies on the `expected` spread."""
    if len(vectors) < 3:
        return Strangers(np.zeros(len(vectors), np.float32), expected)
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[:SAMPLE]]
    similarities = sample @ sample.T
    tree = linkage(squareform(1 - similarities, checks=False).clip(0), "average")
    mean, spread = 0.0, expected
    # One face of each person gives the strangers' scores, which in turn say where one person ends.
    for _ in range(8):
        cohort = np.unique(fcluster(tree, 1 - mean - LENIENT * spread, "distance"), return_index=True)[1]
        if len(cohort) < 3:
            return Strangers(np.full(len(vectors), mean, np.float32), spread)
        scores = squareform(similarities[np.ix_(cohort, cohort)], checks=False)
        trust = len(cohort) ** 2 / (len(cohort) ** 2 + EVEN_PEOPLE**2)
        mean, spread = trust * float(scores.mean()), trust * float(scores.std()) + (1 - trust) * expected
    nearest = round(NEAREST_SHARE * len(cohort))
    if nearest < 2:
        return Strangers(np.full(len(vectors), mean, np.float32), spread)
    likeness = _likeness(vectors, sample[cohort], nearest)
    # Real scores have a longer tail than a normal curve, and the tail is what matters.
    # Blom's formula gives the ranks at which a normal curve would have those nearest strangers.
    ranks = (np.arange(nearest) + 0.625) / (len(cohort) - 0.75)
    spread = (float(likeness.mean()) - mean) / float(-ndtri(ranks).mean())
    return Strangers(mean + LOCAL_WEIGHT * (likeness - likeness.mean()), spread)


def _likeness(vectors: np.ndarray, cohort: np.ndarray, nearest: int) -> np.ndarray:
    """Each face's mean similarity to its nearest strangers. The very nearest may be the same person."""
    means = []
    for start in range(0, len(vectors), _BLOCK):
        top = np.partition(vectors[start : start + _BLOCK] @ cohort.T, -nearest - 1)[:, -nearest - 1 :]
        means.append((top.sum(1) - top.max(1)) / nearest)
    return np.concatenate(means)
