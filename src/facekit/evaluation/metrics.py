"""Verification metrics. A pair is accepted when its score is at or above the threshold."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from facekit.core.rounding import AS_ON_PAPER
from facekit.evaluation.impostors import MIN_FALSE_ACCEPTS

FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
_CHUNK = 512


def best_threshold(scores: np.ndarray, same: np.ndarray) -> float:
    """Midway in the gap between scores that gets most pairs right."""
    values, groups = np.unique(scores, return_inverse=True)
    gain_from_rejecting = np.concatenate([[0], np.bincount(groups, np.where(same, -1, 1)).cumsum()])
    edges = np.concatenate([[values[0] - 1e-3], values, [values[-1] + 1e-3]]).astype(np.float64)
    best = int(gain_from_rejecting.argmax())
    return float(edges[best] + edges[best + 1]) / 2


def fold_accuracies(scores: np.ndarray, same: np.ndarray, folds: int) -> tuple[np.ndarray, np.ndarray]:
    """Each consecutive block's accuracy, at the threshold that is best on the other blocks; and the thresholds."""
    accuracies, thresholds = [], []
    for block in np.array_split(np.arange(len(scores)), folds):
        thresholds.append(best_threshold(np.delete(scores, block), np.delete(same, block)))
        accuracies.append(np.mean((scores[block].astype(np.float64) >= thresholds[-1]) == same[block]))
    return np.array(accuracies), np.array(thresholds)


@dataclass(frozen=True)
class Scores:
    """Both in rising order."""

    genuine: np.ndarray
    impostor: np.ndarray

    @classmethod
    def of_pairs(cls, scores: np.ndarray, same: np.ndarray) -> Self:
        return cls(np.sort(scores[same]), np.sort(scores[~same]))

    @classmethod
    def of_all_pairs(cls, embeddings: np.ndarray, people: list[str]) -> Self:
        labels = np.unique(people, return_inverse=True)[1]
        order = labels.argsort(kind="stable")
        embeddings, ends = embeddings[order], np.bincount(labels).cumsum()[labels[order]]
        genuine, impostor = [], np.empty(int((len(order) - ends).sum()), np.float32)
        filled = 0
        for start in range(0, len(order), _CHUNK):
            block = embeddings[start : start + _CHUNK] @ embeddings[start:].T
            for offset, (row, end) in enumerate(zip(block, ends[start:] - start, strict=False)):
                genuine.append(row[offset + 1 : end].copy())
                impostor[filled : filled + len(row) - end] = row[end:]
                filled += len(row) - end
        impostor.sort()
        return cls(np.sort(np.concatenate(genuine)), impostor)

    def supports(self, far: float) -> bool:
        return far * len(self.impostor) >= MIN_FALSE_ACCEPTS - AS_ON_PAPER

    def threshold_at(self, far: float) -> float:
        """The lowest threshold that accepts no more than this share of impostors."""
        allowed = min(math.floor(far * len(self.impostor) + AS_ON_PAPER), len(self.impostor) - 1)
        return float(np.nextafter(self.impostor[-1 - allowed], np.float32(np.inf)))

    def tar_at(self, far: float) -> float:
        return 1 - int(np.searchsorted(self.genuine, self.threshold_at(far))) / len(self.genuine)

    def tar_at_fars(self) -> dict[str, float]:
        return {f"{far:g}": self.tar_at(far) for far in FARS if self.supports(far)}

    def equal_error_rate(self) -> float:
        rejected = np.searchsorted(self.genuine, self.genuine) / len(self.genuine)
        accepted = 1 - np.searchsorted(self.impostor, self.genuine) / len(self.impostor)
        return float(np.maximum(rejected, accepted).min())


def rank_one(embeddings: np.ndarray, people: list[str]) -> float:
    """Of photos whose person has another, the share whose nearest other photo is of that person."""
    _, labels, counts = np.unique(people, return_inverse=True, return_counts=True)
    probes, hits = np.flatnonzero(counts[labels] > 1), 0
    for start in range(0, len(probes), _CHUNK):
        chosen = probes[start : start + _CHUNK]
        block = embeddings[chosen] @ embeddings.T
        block[np.arange(len(chosen)), chosen] = -np.inf
        hits += int(((labels[block.argmax(1)] == labels[chosen]) & embeddings[chosen].any(1)).sum())
    return hits / len(probes)
