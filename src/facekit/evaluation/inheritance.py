"""Thresholds for a pruned, tuned or quantised model: at its parent's false-accept rate, or none."""

from dataclasses import replace
from typing import Any

import numpy as np

from facekit.core.calibration import MAX_FAR, Bridge, Calibration
from facekit.core.errors import CalibrationError
from facekit.evaluation.calibration import MAX_PHOTOS, calibrate_embeddings
from facekit.evaluation.impostors import people_for, spread_over_people
from facekit.evaluation.photo_calibration import Sample, to_copy
from facekit.evaluation.protocols import PairSet, Unseen, images_of
from facekit.evaluation.subjects import CropSource
from facekit.evaluation.verification import Evaluation
from facekit.inference.embedder import Embedder
from facekit.inference.pipeline import Pipeline
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile

# From this mean cosine between their embeddings of one photo, two models share a space.
SAME_SPACE = 0.7


def calibrate_child(parent: ModelFile, child: ModelFile, unseen: Unseen, compute: Compute) -> ModelFile:
    """Give the child its own thresholds and, if it stayed in its parent's space, those for its parent's galleries."""
    inherited, images = parent.card.calibration, images_of(unseen)
    people = unseen.people if isinstance(unseen, PairSet) else None
    labels = np.unique(people, return_inverse=True)[1] if people else np.arange(len(images))
    if isinstance(unseen, PairSet) and not (people or inherited):
        listed = Evaluation(child.card.name, unseen, Embedder(child, compute).embed_all(images))
        return _unbridged(child, listed.calibrate_if_possible())
    if not (people or inherited) or labels.max(initial=0) + 1 < people_for(inherited.far if inherited else MAX_FAR):
        return _unbridged(child, None)
    chosen = spread_over_people(labels, MAX_PHOTOS)
    images, labels = [images[x] for x in chosen], labels[chosen]
    try:
        ours = _sample(child, compute, images, to_copy(labels))
        theirs = ours if child is parent else _sample(parent, compute.without_int8(), images, [])
        if inherited and not people:
            return _from_parents_answers(parent, child, inherited, theirs, ours)
        return _with_thresholds(parent, child, theirs, ours, labels[ours.places], inherited.far if inherited else None)
    except CalibrationError:
        # Too few people have a face that can be judged.
        return _unbridged(child, None)


def _unbridged(child: ModelFile, calibration: Calibration | None) -> ModelFile:
    return child.with_card(calibration=calibration, bridges=())


def _sample(model: ModelFile, compute: Compute, images: list[Any], copied: list[int]) -> Sample:
    pipeline = Pipeline(model, threads=compute.threads, runtime=compute.runtime, precision=compute.precision)
    return Sample.of(pipeline.embedder, CropSource(pipeline, aligned=True), images, copied)


def _with_thresholds(
    parent: ModelFile, child: ModelFile, theirs: Sample, ours: Sample, labels: np.ndarray, far: float | None
) -> ModelFile:
    inherited, people = parent.card.calibration, labels.tolist()
    comparable = child is not parent and theirs.embeddings.shape == ours.embeddings.shape
    shared = comparable and (theirs.embeddings * ours.embeddings).sum(1).mean() >= SAME_SPACE
    # The parent's crowds may know of children, or of other faces that these photos lack.
    crowds = inherited.crowds if inherited and shared else None
    own = calibrate_embeddings(ours.embeddings, people, far, degraded=ours.degraded, crowds=crowds).calibration
    bridges: tuple[Bridge, ...] = ()
    if shared:
        across = calibrate_embeddings(
            ours.embeddings, people, own.far, crowds=own.crowds, learn=False, against=theirs.embeddings
        )
        bridges = (Bridge((parent.fingerprint, *parent.card.lineage), across.calibration),)
        # The earlier models are not at hand, so the stricter of the two steps stands for both.
        bridges += tuple(
            replace(x, calibration=_at_least(across.calibration, x.calibration)) for x in parent.card.bridges
        )
    return child.with_card(calibration=replace(own, usual=ours.usual), bridges=bridges)


def _from_parents_answers(
    parent: ModelFile, child: ModelFile, inherited: Calibration, theirs: Sample, ours: Sample
) -> ModelFile:
    """With no labels, photos that the parent accepts as one person count as one.

    That hides the parent's own false accepts, so the child never gets a lower threshold than its parent either.
    """
    labels = _guess_people(theirs.embeddings, inherited.threshold_at(inherited.far / 100)[0])
    card = (child := _with_thresholds(parent, child, theirs, ours, labels, inherited.far)).card
    assert card.calibration
    bridges = tuple(replace(x, calibration=_at_least(x.calibration, inherited)) for x in card.bridges)
    return child.with_card(calibration=_at_least(card.calibration, inherited), bridges=bridges)


def _guess_people(embeddings: np.ndarray, threshold: float) -> np.ndarray:
    """Each photo joins the person of the most similar earlier photo, if that reaches the threshold."""
    labels = np.arange(len(embeddings))
    for index in range(1, len(embeddings)):
        scores = embeddings[:index] @ embeddings[index]
        if scores.max() >= threshold:
            labels[index] = labels[scores.argmax()]
    return labels


def _at_least(calibration: Calibration, other: Calibration) -> Calibration:
    thresholds = {rate: max(x, other.threshold_at(float(rate))[0]) for rate, x in calibration.thresholds.items()}
    return replace(calibration, thresholds=thresholds)
