"""Average linkage on a graph of nearest neighbours, with a bar that follows the chance of a lookalike."""

import numpy as np
from scipy.special import ndtri

from facekit.core.neighbours import components, nearest_pairs, pair_products, sum_by
from facekit.evaluation.strangers import USUAL_SPREAD, Strangers, measure_strangers

# The chance, by a normal curve, that some stranger passes a lone face's bar. Among few groups the bar stops
# falling, since the few people of an album are often relatives.
RISK, LEAST_RIVALS = 0.2, 700
NEIGHBOURS, SEARCHES = 10, 4
# A group this many times larger hardly changes by taking in another, so it may take in many in one round.
MUCH_LARGER = 8


def cluster_embeddings(
    embeddings: np.ndarray, expected: float = USUAL_SPREAD, cautions: np.ndarray | None = None
) -> np.ndarray:
    """A person's number for each unit vector, from 0 for the person with the most.

    Args:
        expected: The spread of strangers' scores, as far as it is known.
        cautions: From `caution`, to raise the bar between poor faces, and within a crowd, as `verify` does.
    """
    if len(embeddings) < 2:
        return np.zeros(len(embeddings), int)
    cautions = np.zeros((len(embeddings), 1), np.float32) if cautions is None else cautions
    groups = _Groups(embeddings, measure_strangers(embeddings, expected), cautions)
    # A search among the groups finds pairs that were missed, or crowded out by near copies of one photo.
    for _ in range(SEARCHES):
        before = len(groups.sizes)
        groups.merge_neighbours()
        if len(groups.sizes) > 0.995 * before:
            break
    return np.argsort(np.argsort(-groups.sizes, kind="stable"))[groups.labels]


class _Groups:
    """The mean similarity between two groups' faces is the product of their mean vectors, so sums are all they keep."""

    def __init__(self, vectors: np.ndarray, strangers: Strangers, cautions: np.ndarray) -> None:
        self.labels = np.arange(len(vectors))
        self.sizes = np.ones(len(vectors), np.float32)
        self._sums, self._level_sums, self._caution_sums = vectors, strangers.levels, cautions
        self._spread = strangers.spread

    def merge_neighbours(self) -> None:
        # Somewhat below the bar, which falls as the groups become fewer.
        least = float(self._level_sums.sum()) / len(self.labels) + self._bar() - self._spread
        means = self._sums if len(self.sizes) == len(self.labels) else self._sums / self.sizes[:, None]
        first, second = nearest_pairs(means, NEIGHBOURS, least)
        while len(first):
            count = len(self.sizes)
            pairs = np.sort(np.minimum(first, second).astype(np.int64) * count + np.maximum(first, second))
            first, second = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], count)
            if not (chosen := self._choose(first, second)).any():
                return
            merged = components(first[chosen], second[chosen], count)
            self.labels = merged[self.labels]
            self._sums, self._level_sums, self._caution_sums, self.sizes = (
                sum_by(merged, values, merged.max() + 1)
                for values in (self._sums, self._level_sums, self._caution_sums, self.sizes)
            )
            apart = merged[first] != merged[second]
            first, second = merged[first[apart]], merged[second[apart]]

    def _choose(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The pairs above the bar that are each other's best: one merge at a time would come to the same ones."""
        sizes, levels = self.sizes, self._level_sums / self.sizes
        totals = pair_products(self._sums, first, second) - pair_products(self._caution_sums, first, second)
        scores = totals / (sizes[first] * sizes[second]) - (levels[first] + levels[second]) / 2
        best = np.full(len(sizes), self._bar(), np.float32)
        np.maximum.at(best, first, scores)
        np.maximum.at(best, second, scores)
        first_wants, second_wants = scores >= best[first], scores >= best[second]
        return (
            (first_wants & second_wants)
            | (first_wants & (sizes[second] >= MUCH_LARGER * sizes[first]))
            | (second_wants & (sizes[first] >= MUCH_LARGER * sizes[second]))
        )

    def _bar(self) -> float:
        return -self._spread * float(ndtri(RISK / max(len(self.sizes), LEAST_RIVALS)))
