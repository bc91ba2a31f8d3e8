"""IJB's 1:1 verification, scored as InsightFace's script scores it, so that figures compare with published ones."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from facekit.core.alignment import similarity_transform, template
from facekit.core.image import read_image
from facekit.core.parallel import ordered_map, progress
from facekit.evaluation.ijb_layout import TemplateSet
from facekit.evaluation.metrics import Scores
from facekit.inference.embedder import BATCH, Embedder
from facekit.inference.pipeline import Pipeline

FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_TEMPLATES_AT_ONCE = 256


@dataclass(frozen=True)
class TemplateEvaluation:
    name: str
    protocol: TemplateSet
    # A unit vector for each template.
    embeddings: np.ndarray
    scores: Scores

    @property
    def tar_at_far(self) -> dict[str, float]:
        return {f"{far:g}": nearest_tar(self.scores, far) for far in FARS if self.scores.supports(far)}

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "tar_at_far": self.tar_at_far,
            "templates": len(self.embeddings),
            "pairs": len(self.protocol.same),
            "images": len(self.protocol.photos),
        }


def evaluate_ijb(pipeline: Pipeline, protocol: TemplateSet, flip: bool = True) -> TemplateEvaluation:
    """With `flip`, as in published figures, each mirror image's embedding is added. No detector is used."""
    embeddings = _pooled(pipeline.workers.embedder, protocol, flip)
    scores = Scores.of_pairs(pair_scores(embeddings, protocol.pairs), protocol.same)
    return TemplateEvaluation(pipeline.embedder.model.card.name, protocol, embeddings, scores)


def _pooled(embedder: Embedder, protocol: TemplateSet, flip: bool) -> np.ndarray:
    """A video counts as much as one photo. Within that, a face counts by its detector score and embedding's length."""
    keys = np.c_[protocol.templates, protocol.media]
    _, media, frames = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    weights = protocol.detector_scores / frames[media.ravel()]

    def crop(place: int) -> np.ndarray:
        # Not `align`, which smooths large faces first, and so would move the figures from the published ones.
        matrix = similarity_transform(protocol.landmarks[place], template(embedder.size))
        return cv2.warpAffine(read_image(protocol.photos[place]), matrix, embedder.size[::-1])

    def weighted(places: np.ndarray) -> np.ndarray:
        rows, lengths = embedder.embed_with_lengths(np.stack([crop(place) for place in places]), flip)
        return rows * (lengths * weights[places])[:, None]

    batches = np.split(np.arange(len(weights)), range(BATCH, len(weights), BATCH))
    results = progress(ordered_map(weighted, batches, embedder.engine.compute.threads), "Embedding", len(batches))
    sums = np.zeros((protocol.templates.max() + 1, embedder.dimension))
    for places, rows in zip(batches, results, strict=True):
        np.add.at(sums, protocol.templates[places], rows)
    return (sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-30)).astype(np.float32)


def pair_scores(embeddings: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A few templates at a time, in one product with all that they are paired with."""
    order, scores = np.argsort(pairs[:, 0], kind="stable"), np.empty(len(pairs), np.float32)
    starts = np.arange(0, len(embeddings), _TEMPLATES_AT_ONCE)
    for start, chosen in zip(starts, np.split(order, np.searchsorted(pairs[order, 0], starts[1:])), strict=True):
        partners, columns = np.unique(pairs[chosen, 1], return_inverse=True)
        block = embeddings[start : start + _TEMPLATES_AT_ONCE] @ embeddings[partners].T
        scores[chosen] = block[pairs[chosen, 0] - start, columns]
    return scores


def nearest_tar(scores: Scores, far: float) -> float:
    """At the step of the ROC curve whose false-accept rate is nearest to `far`, which may lie a little above it."""
    steps = np.concatenate([[-np.inf], scores.genuine, [np.inf]]).astype(scores.genuine.dtype)
    fars, tars = ((len(x) - np.searchsorted(x, steps)) / len(x) for x in (scores.impostor, scores.genuine))
    return float(tars[np.abs(fars - far).argmin()])
