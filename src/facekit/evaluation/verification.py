"""Scoring a model on a protocol."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from facekit.core.calibration import MAX_FAR, Calibration
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.parallel import progress
from facekit.evaluation.calibration import PREFERRED_FAR, RATES, calibrate_embeddings
from facekit.evaluation.impostors import strongest_pairs
from facekit.evaluation.metrics import Scores, fold_accuracies, rank_one
from facekit.evaluation.protocols import FOLDS, MAX_PHOTOS_FOR_ALL_PAIRS, PairSet
from facekit.evaluation.subjects import CropSource
from facekit.inference.pipeline import Pipeline


@dataclass(frozen=True)
class Evaluation:
    name: str
    protocol: PairSet
    # All zero for a photo in which no face was found.
    embeddings: np.ndarray
    # Each face's quality, where it was judged; 0 for a photo with no face.
    qualities: np.ndarray | None = None

    @cached_property
    def found(self) -> np.ndarray:
        return np.asarray(self.embeddings.any(axis=1))

    @cached_property
    def pair_scores(self) -> np.ndarray:
        a, b = self.protocol.pairs.T
        # A photo with no face matches nothing, and stays in the count.
        return np.where(
            self.found[a] & self.found[b], np.einsum("ij,ij->i", self.embeddings[a], self.embeddings[b]), -1
        ).astype(np.float32)

    @cached_property
    def folds(self) -> tuple[np.ndarray, np.ndarray]:
        return fold_accuracies(self.pair_scores, self.protocol.same, FOLDS)

    @property
    def accuracy(self) -> float:
        return float(self.folds[0].mean())

    @property
    def threshold(self) -> float:
        return float(self.folds[1].mean())

    @property
    def people(self) -> list[str] | None:
        """Who is in each photo, if that is known and all pairs fit in memory."""
        return self.protocol.people if len(self.embeddings) <= MAX_PHOTOS_FOR_ALL_PAIRS else None

    @cached_property
    def listed_scores(self) -> Scores:
        return Scores.of_pairs(self.pair_scores, self.protocol.same)

    @cached_property
    def scores(self) -> Scores:
        """Every pair of photos where the people are known, which reaches far lower rates."""
        return Scores.of_all_pairs(self.embeddings, self.people) if self.people else self.listed_scores

    def calibrate_if_possible(self, far: float | None = None) -> Calibration | None:
        """At `far` or not at all. With no rate given, at the strictest that the people support."""
        if people := self.protocol.people:
            # Faceless photos would pass for impostors that were rejected.
            named = [person for person, found in zip(people, self.found, strict=True) if found]
            with contextlib.suppress(FacekitError):
                return calibrate_embeddings(self.embeddings[self.found], named, far).calibration
            return None
        # A published list of pairs names nobody, but draws its few strangers from thousands of people.
        usable = self.found[self.protocol.pairs].all(1)
        scores = Scores.of_pairs(self.pair_scores[usable], self.protocol.same[usable])
        thresholds = {
            f"{rate:g}": scores.threshold_at(rate) for rate in (*RATES, far) if rate and scores.supports(rate)
        }
        far = far or min([MAX_FAR, *(x for x in map(float, thresholds) if x >= PREFERRED_FAR)])
        return Calibration(far, thresholds, 0, len(scores.impostor)) if f"{far:g}" in thresholds else None

    def worst_pairs(self, same: bool, count: int) -> list[tuple[int, int, float]]:
        """Two photos and their score: the lowest of one person, or the highest of two. Of all pairs, given names."""
        if not self.people:
            listed = np.flatnonzero(self.protocol.same == same)
            worst = listed[np.argsort(self.pair_scores[listed] * (1 if same else -1), kind="stable")[:count]]
            return [
                (int(a), int(b), float(x))
                for (a, b), x in zip(self.protocol.pairs[worst], self.pair_scores[worst], strict=True)
            ]
        rows, labels = self.embeddings, np.unique(self.people, return_inverse=True)[1]
        if not same:
            a, b, scores = strongest_pairs(rows, rows, labels, count)
            return list(zip(a.tolist(), b.tolist(), scores.tolist(), strict=True))
        pairs = []
        for label in np.flatnonzero(np.bincount(labels) > 1):
            own = np.flatnonzero(labels == label)
            a, b, scores = strongest_pairs(rows[own], -rows[own], np.arange(len(own)), 1)
            pairs.append((int(own[a[0]]), int(own[b[0]]), -float(scores[0])))
        return sorted(pairs, key=lambda pair: pair[2])[:count]

    def to_json(self) -> dict[str, Any]:
        scores = self.scores if self.protocol.sampled else self.listed_scores
        return {
            "model": self.name,
            "accuracy": self.accuracy,
            "accuracy_std": float(self.folds[0].std()),
            "threshold": self.threshold,
            "tar_at_far": scores.tar_at_fars(),
            "eer": scores.equal_error_rate(),
            "all_pairs_tar_at_far": self.scores.tar_at_fars() if self.people else None,
            "rank1": rank_one(self.embeddings, self.people) if self.people else None,
            "pairs": len(self.pair_scores),
            "images": len(self.embeddings),
            "images_without_face": int((~self.found).sum()),
        }


def evaluate(pipeline: Pipeline, protocol: PairSet, aligned: bool = False, flip: bool = False) -> Evaluation:
    crops, embedder = CropSource(pipeline, aligned or protocol.aligned), pipeline.workers.embedder
    if not protocol.aligned:
        crops.check(protocol.images)

    def embed(image: Any) -> tuple[list[Face], np.ndarray]:
        face, crop = crops.subject(image)
        return embedder.assess_crops(crop[None], [face], flip)

    count = len(protocol.images)
    embeddings, qualities = np.zeros((count, embedder.dimension), np.float32), np.zeros(count, np.float32)
    for row, (_, result) in enumerate(progress(crops.each(embed, protocol.images), "Embedding", count)):
        if result:
            qualities[row], embeddings[row] = result[0][0].quality, result[1][0]
    if not embeddings.any():
        raise FacekitError(f"{protocol.source}: no face was found in any photo")
    return Evaluation(embedder.model.card.name, protocol, embeddings, qualities)
