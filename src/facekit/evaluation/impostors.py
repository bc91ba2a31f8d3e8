"""The highest scores among pairs of different people, with the evidence counted in people.

Two people with a hundred photos each are one pair of strangers, not ten thousand. So each pair of people has the
same weight, which its pairs of photos share.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from facekit.core.rounding import AS_ON_PAPER

# A rate is measured only if at least this many false accepts stand behind it.
MIN_FALSE_ACCEPTS = 3
KEPT = 1_000_000
_SCORES_AT_ONCE = 4_000_000
_RESAMPLES = 200
# Calibration gives no credit for this much of a threshold's rise. So among ordinary faces the threshold is what it
# would be with no crowds known, and crowds only ever tighten it.
_UNCREDITED_RISE = 0.05


def people_for(far: float) -> int:
    """The least number of people among whom a rate can be measured."""
    return math.ceil(0.5 + math.sqrt(0.25 + 2 * MIN_FALSE_ACCEPTS / far) - AS_ON_PAPER)


def strongest_pairs(
    left: np.ndarray, right: np.ndarray, labels: np.ndarray, count: int, rises: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows a < b with different labels for which `left[a] @ right[b]` is highest, and those scores, falling."""
    step, floor = max(1, _SCORES_AT_ONCE // max(len(left), 1)), -np.inf
    pairs, scores = np.zeros((0, 2), np.int32), np.zeros(0, np.float32)
    for start in range(0, len(left), step):
        block = left[start : start + step] @ right[start:].T
        a, b = np.divmod(np.flatnonzero(block > floor), block.shape[1])
        wanted = (a < b) & (labels[a + start] != labels[b + start])
        new, values = np.stack([a[wanted], b[wanted]], 1).astype(np.int32) + start, block[a[wanted], b[wanted]]
        if rises is not None:
            values -= (rises[new[:, 0]] * rises[new[:, 1]] - _UNCREDITED_RISE).clip(0)
        pairs, scores = np.concatenate([pairs, new]), np.concatenate([scores, values])
        if len(scores) > count:
            highest = np.argpartition(-scores, count)[:count]
            pairs, scores = pairs[highest], scores[highest]
            floor = scores.min()
    order = np.argsort(-scores, kind="stable")
    return pairs[order, 0], pairs[order, 1], scores[order]


@dataclass(frozen=True)
class Impostors:
    # Each photo's person, as a number.
    labels: np.ndarray
    a: np.ndarray
    b: np.ndarray
    scores: np.ndarray
    # The same for fewer photos, all of whose pairs fit. It answers for the rates that the highest scores do not reach.
    sample: "Impostors | None" = None

    @classmethod
    def of(cls, left: np.ndarray, right: np.ndarray, labels: np.ndarray, rises: np.ndarray | None = None) -> Self:
        """`left` and `right` are the same photos, by one model or two. A pair's threshold rises by its `rises`."""
        sample, most = None, math.isqrt(2 * KEPT)
        if len(labels) > most:
            few = spread_over_people(labels, most)
            sample = cls.of(left[few], right[few], labels[few], None if rises is None else rises[few])
        return cls(labels, *strongest_pairs(left, right, labels, KEPT, rises), sample)

    @cached_property
    def _photos(self) -> np.ndarray:
        return np.bincount(self.labels)

    @property
    def people(self) -> int:
        return int(np.count_nonzero(self._photos))

    @property
    def person_pairs(self) -> int:
        return math.comb(self.people, 2)

    @property
    def photo_pairs(self) -> int:
        return (len(self.labels) ** 2 - int(self._photos @ self._photos)) // 2

    @cached_property
    def _shares(self) -> np.ndarray:
        """Each pair's share of all the evidence."""
        return 1 / (self._photos[self.labels[self.a]] * self._photos[self.labels[self.b]] * float(self.person_pairs))

    @cached_property
    def _rates(self) -> np.ndarray:
        return self._shares.cumsum()

    def supports(self, far: float) -> bool:
        return self.people >= people_for(far)

    def _answering(self, far: float) -> "Impostors":
        return self.sample if self.sample and not (len(self._rates) and self._rates[-1] > far) else self

    def threshold_at(self, far: float) -> float:
        """The lowest threshold that accepts no more than this share of strangers."""
        source = self._answering(far)
        first_too_many = min(int(np.searchsorted(source._rates, far * (1 + AS_ON_PAPER))), len(source.scores) - 1)
        return float(np.nextafter(source.scores[first_too_many], np.float32(np.inf)))

    def range_at(self, far: float) -> tuple[float, float]:
        """Where the rate at that threshold lies for 95 of 100 other sets of people, by resampling the people."""
        source, random = self._answering(far), np.random.default_rng(0)
        accepted = source.scores >= self.threshold_at(far)
        a, b, shares = source.labels[source.a[accepted]], source.labels[source.b[accepted]], source._shares[accepted]
        rates = []
        for _ in range(_RESAMPLES):
            draws = random.poisson(source._photos > 0)
            pairs = (draws.sum() ** 2 - draws @ draws) / 2
            rates.append(shares @ (draws[a] * draws[b]) * source.person_pairs / max(pairs, 1))
        low, high = np.quantile(rates, [0.025, 0.975]).tolist()
        return min(low, far), min(max(high, far), 1.0)

    def without(self, confused: list[tuple[int, int]]) -> Self:
        """Leaving out these pairs of people, who are not really different."""
        if not confused:
            return self
        keys = _pair_keys(self.labels[self.a], self.labels[self.b])
        kept = ~np.isin(keys, _pair_keys(*np.array(confused).T))
        sample = self.sample and self.sample.without(confused)
        return replace(self, a=self.a[kept], b=self.b[kept], scores=self.scores[kept], sample=sample)


def _pair_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second)


def spread_over_people(labels: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` photos: one of everybody, then a second of everybody, and so on. The same on every call."""
    order = np.random.default_rng(0).permutation(len(labels))
    by_person = order[np.argsort(labels[order], kind="stable")]
    turn = np.empty(len(labels), int)
    turn[by_person] = np.arange(len(labels)) - np.searchsorted(labels[by_person], labels[by_person])
    return np.sort(order[np.argsort(turn[order], kind="stable")[:count]])
