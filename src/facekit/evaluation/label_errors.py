"""Pairs of names that cannot be different people, found from the tail of their scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from facekit.core.calibration import MAX_THRESHOLD
from facekit.evaluation.impostors import Impostors

SAME_PHOTO, SAME_PERSON, WRONG_FOLDER = "same photo", "same person", "wrong folder"
# A copy of a photo, also resized or saved again, scores at least this.
COPY = 0.95
ORDINARY_RATE = 0.01
# The tail is fitted where this many pairs of people stand behind it, so that a few errors do not bend it.
_STEADY_PAIRS = 20
# About this many pairs of real strangers are taken for errors, whatever the size of the set.
_FALSE_ALARMS = 0.3


@dataclass(frozen=True)
class LabelError:
    kind: str
    # Two photos, by their place in the set. For a wrong folder, the first is the one that is misplaced.
    photos: tuple[int, int]
    similarity: float

    def describe(self, photos: Sequence[str], people: Sequence[str]) -> str:
        a, b = self.photos
        claim = {
            SAME_PHOTO: f"one photo is filed under both {people[a]} and {people[b]}",
            SAME_PERSON: f"{people[a]} and {people[b]} look like one person",
            WRONG_FOLDER: f"a photo of {people[b]} seems to be filed under {people[a]}",
        }[self.kind]
        return f"{claim} ({photos[a]} and {photos[b]}, similarity {self.similarity:.2f})"


@dataclass(frozen=True)
class Bars:
    """The similarities by which labels are judged."""

    # Below this, two photos are no more alike than many strangers are.
    ordinary: float
    # From this, they show one person.
    beyond: float
    # From this, they are one picture.
    copy: float

    @classmethod
    def measured(cls, impostors: Impostors, rate: float) -> Self:
        """`rate` is the share of strangers that may pass for one person."""
        # A weak model puts different people nearly as close as a good one puts copies.
        copy = max(COPY, (1 + impostors.threshold_at(0.1)) / 2)
        return cls(impostors.threshold_at(ORDINARY_RATE), min(beyond_strangers(impostors, rate), copy), copy)

    @classmethod
    def expected(cls, mean: float, spread: float, rate: float) -> Self:
        """With too few people to measure, take strangers' scores for normal."""
        ordinary, beyond = (mean - spread * NormalDist().inv_cdf(x) for x in (ORDINARY_RATE, rate))
        return cls(ordinary, min(beyond, COPY), COPY)


def beyond_strangers(impostors: Impostors, rate: float) -> float:
    """The score that this share of strangers reach, where that is too few to count.

    The body of the scores is carried on to that rate. As a normal tail that comes out a little low, and as an
    exponential tail a little high, so this is midway.
    """
    rare = max(1e-3, _STEADY_PAIRS / max(impostors.person_pairs, 1))
    if rare > 0.25:
        return math.inf
    rates = np.array([min(10 * rare, 0.5), rare, rate])
    low, high = np.arctanh(np.clip([impostors.threshold_at(x) for x in rates[:2]], -MAX_THRESHOLD, MAX_THRESHOLD))
    scales = np.array([np.log(rates), [NormalDist().inv_cdf(x) for x in rates]])
    return math.tanh(low + (high - low) * np.mean((scales[:, 2] - scales[:, 0]) / (scales[:, 1] - scales[:, 0])))


def find_label_errors(impostors: Impostors, embeddings: np.ndarray) -> list[LabelError]:
    """The worst pair of photos for each such pair of names, worst first."""
    if not len(impostors.scores):
        return []
    labels, bars = impostors.labels, Bars.measured(impostors, _FALSE_ALARMS / impostors.photo_pairs)
    suspect = impostors.scores >= bars.beyond

    def is_misfit(photo: int) -> bool:
        own = labels == labels[photo]
        own[photo] = False
        return bool(own.any()) and float((embeddings[own] @ embeddings[photo]).max()) < bars.ordinary

    found: dict[frozenset[int], LabelError] = {}
    for a, b in zip(impostors.a[suspect].tolist(), impostors.b[suspect].tolist(), strict=True):
        if (names := frozenset((labels[a], labels[b]))) not in found:
            similarity, misfits = float(embeddings[a] @ embeddings[b]), (is_misfit(a), is_misfit(b))
            kind = SAME_PHOTO if similarity >= bars.copy else WRONG_FOLDER if any(misfits) else SAME_PERSON
            found[names] = LabelError(kind, (b, a) if misfits[1] else (a, b), similarity)
    return list(found.values())
