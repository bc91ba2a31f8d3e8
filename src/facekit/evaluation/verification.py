"""Scoring a model on a protocol."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from facekit.core.card import MAX_FAR, Calibration
from facekit.core.errors import FacekitError, NoFaceError
from facekit.core.image import LazyPhoto
from facekit.core.parallel import progress
from facekit.evaluation.metrics import Scores, fold_accuracies, rank_one
from facekit.evaluation.protocols import FOLDS, MAX_PHOTOS_FOR_ALL_PAIRS, PairSet
from facekit.inference.pipeline import Pipeline
from facekit.inference.prominence import most_prominent


@dataclass(frozen=True)
class Evaluation:
    name: str
    protocol: PairSet
    # All zero for a photo in which no face was found.
    embeddings: np.ndarray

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

    def calibrate(self, far: float | None = None) -> Calibration:
        # Faceless photos would pass for impostors that were rejected.
        if self.people:
            people = [person for person, found in zip(self.people, self.found, strict=True) if found]
            scores = self.scores if self.found.all() else Scores.of_all_pairs(self.embeddings[self.found], people)
            return scores.calibrate(len(set(people)), far)
        usable = self.found[self.protocol.pairs].all(1)
        return Scores.of_pairs(self.pair_scores[usable], self.protocol.same[usable]).calibrate(0, far)

    def calibrate_if_possible(self) -> Calibration | None:
        return self.calibrate() if self.scores.supports(MAX_FAR) else None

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
    pipeline = pipeline.workers
    embedder = pipeline.embedder
    if aligned or protocol.aligned:
        return Evaluation(embedder.model.card.name, protocol, embedder.embed_all(protocol.images, flip))
    detector = pipeline.detector

    def embed(image: Any) -> np.ndarray:
        photo = LazyPhoto(image)
        return embedder.embed_faces(photo, [most_prominent(detector.detect(photo), photo)], flip)[0]

    embeddings = np.zeros((len(protocol.images), embedder.dimension), np.float32)
    for row, (_, result) in enumerate(progress(pipeline.each(embed, protocol.images), "Embedding", len(embeddings))):
        if not isinstance(result, FacekitError):
            embeddings[row] = result
        elif not isinstance(result, NoFaceError):
            raise result
    if not embeddings.any():
        raise FacekitError(f"{protocol.source}: no face was found in any photo")
    return Evaluation(embedder.model.card.name, protocol, embeddings)
