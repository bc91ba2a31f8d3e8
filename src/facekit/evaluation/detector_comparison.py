"""A detector against its parent."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from facekit.core.face import Face
from facekit.core.image import encode_image, read_image, resize
from facekit.core.scenes import Scene, sides
from facekit.evaluation.comparison import Comparison, speed_note
from facekit.evaluation.detection import LEAST_SCORE, all_detections, landmark_error, score_detections
from facekit.evaluation.hard_scenes import RECOGNISABLE, hard_precisions
from facekit.evaluation.latency import measure_costs
from facekit.inference.detectors.base import SCORE
from facekit.inference.drawing import draw_faces
from facekit.inference.pipeline import Pipeline
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile

PICTURES, PICTURE_WIDTH = 3, 480
# Beyond this, the faces that a lower score adds would mostly be false.
MOST_LOWERING, ENOUGH_FACES = 0.7, 50


def compare_detectors(
    parent: ModelFile,
    child: ModelFile,
    scenes: Sequence[Scene],
    levels: dict[str, Sequence[Scene]],
    compute: Compute,
    model_labelled: bool,
) -> Comparison:
    models, facts, sure = [parent, child], [], []
    costs = measure_costs(models, compute, first_is_parent=True)
    pipelines = [
        Pipeline(detector=model, min_score=LEAST_SCORE, **asdict(own))
        for model, own in ((parent, compute.without_int8()), (child, compute))
    ]
    detections = [all_detections(pipeline, scenes) for pipeline in pipelines]
    for model, cost, pipeline, found in zip(models, costs, pipelines, detections, strict=True):
        facts.append({"model": model.card.name, **asdict(cost), **score_detections(found, scenes, levels)})
        facts[-1]["min_score"] = pipeline.detector.default_score
        sure.append([rows[rows[:, SCORE] >= pipeline.detector.default_score] for rows in found])
    for own, figures in zip(facts, hard_precisions([x.detector for x in pipelines], detections, scenes), strict=True):
        own["hard_faces"] = figures
    parents = [
        Scene.of(scene.path, rows[:, :4], sides(rows).min(1) >= RECOGNISABLE, rows[:, SCORE + 1 :])
        for scene, rows in zip(scenes, sure[0], strict=True)
    ]
    facts[1]["landmark_shift"] = landmark_error(sure[1], parents)
    truth = "the parent's own detections" if model_labelled else "their labels"
    notes = [
        f"{speed_note(*facts)} That is the network alone, on 640 x 480 pixels.",
        f"Average precision is over {len(scenes):,} photos, against {truth}.",
    ]
    # Where the two disagree most.
    shown = np.argsort([-abs(len(a) - len(b)) / (len(a) + 5) for a, b in zip(*sure, strict=True)])[:PICTURES]
    pictures = [
        [_picture(model, scenes[index], rows[index]) for model, rows in zip(models, sure, strict=True)]
        for index in shown
    ]
    return Comparison(facts, [], notes, pictures)


def calibrate_detector(parent: ModelFile, child: ModelFile, scenes: Sequence[Scene], compute: Compute) -> ModelFile:
    """A cut model is less sure of itself, so it gets the score at which it reports as many faces as its parent."""
    theirs = Pipeline(detector=parent, **asdict(compute.without_int8()))
    usual, count = theirs.detector.default_score, sum(map(len, all_detections(theirs, scenes)))
    if count < ENOUGH_FACES:
        return child
    least = MOST_LOWERING * usual
    found = all_detections(Pipeline(detector=child, min_score=least, **asdict(compute)), scenes)
    scores = np.sort(np.concatenate(found)[:, SCORE])[::-1]
    return child.with_card(min_score=min(float(scores[count - 1]), usual) if count <= len(scores) else least)


def _picture(model: ModelFile, scene: Scene, rows: np.ndarray) -> tuple[str, bytes]:
    drawn = draw_faces(read_image(scene.path), list(map(Face.from_row, rows)))
    height = max(1, round(PICTURE_WIDTH * len(drawn) / drawn.shape[1]))
    return f"{model.card.name}: {len(rows)} faces", encode_image(resize(drawn, PICTURE_WIDTH, height), "scene.jpg")
