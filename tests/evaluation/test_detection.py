import numpy as np
import pytest

from facekit import Pipeline
from facekit.core.scenes import Scene, overlaps, read_scenes
from facekit.evaluation.detection import all_detections, average_precision, landmark_error
from facekit.evaluation.detector_comparison import calibrate_detector
from facekit.export.to_onnx import to_onnx
from facekit.network import Network
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile


def by_the_rules(detections, scenes):
    """One threshold at a time, in a plain loop."""
    scores = [row[4] for rows in detections for row in rows]
    points = []
    for step in range(1000):
        threshold, proposed, found = min(scores) + (1 - (step + 1) / 1000) * (max(scores) - min(scores)), 0, 0
        for rows, scene, shared in zip(
            detections, scenes, map(overlaps, detections, [x.boxes for x in scenes]), strict=True
        ):
            faces = [x.argmax() if x.max() >= 0.5 else None for x in shared[rows[:, 4] >= threshold]]
            proposed += sum(face is None or scene.counts[face] for face in faces)
            found += len({face for face in faces if face is not None and scene.counts[face]})
        points.append((found / sum(scene.counts.sum() for scene in scenes), found / max(proposed, 1)))
    recalls = [0, *(recall for recall, _ in points)]
    return sum((recalls[i + 1] - recalls[i]) * max(precision for _, precision in points[i:]) for i in range(1000))


def test_average_precision_follows_the_rules():
    random, scenes, detections = np.random.default_rng(0), [], []
    for _ in range(3):
        corners = random.uniform(0, 200, (8, 2))
        boxes = np.c_[corners, corners + random.uniform(10, 40, (8, 2))]
        scenes.append(Scene.of("", boxes, random.random(8) < 0.7))
        detections.append(np.c_[boxes[random.integers(8, size=14)] + random.normal(0, 3, (14, 4)), random.random(14)])
    assert 0.2 < by_the_rules(detections, scenes) == pytest.approx(average_precision(detections, scenes))


def test_landmark_error_is_a_share_of_the_face():
    scene = Scene.of("", np.array([[0, 0, 100, 25]]), np.array([True]), np.zeros((1, 10)))
    rows = np.array([[0, 0, 100, 25, 0.5, *[30, 40] * 5], [0, 0, 99, 25, 0.9, *[3, 4] * 5]])
    assert landmark_error([rows], [scene]) == pytest.approx(0.1) and landmark_error([rows[:0]], [scene]) is None


def test_the_command_scores_wider_s_three_lists(facekit, wider, yunet, tmp_path):
    labels = wider / "wider_face_val_bbx_gt.txt"
    ap = facekit("evaluate", "--detector", yunet, "--labels", labels, "--quick", "--json").json["ap"]
    assert ap["easy"] > ap["medium"] > ap["hard"] > 0.4 and ap["easy"] > 0.8
    facekit("evaluate", "--detector", yunet, "--labels", labels, "--images", tmp_path).refused("does not exist")


def test_a_timid_child_gets_the_score_at_which_it_finds_as_many_faces(wider, scrfd):
    parent, network = ModelFile.open(scrfd), Network.load(scrfd)
    for layer in network.module.children():
        if len(layer.weight) == 2:
            layer.bias.data -= 0.3
    scenes = read_scenes(wider / "wider_face_val_bbx_gt.txt")[:8]
    child = calibrate_detector(parent, to_onnx(network), scenes, Compute())
    before, after = (sum(map(len, all_detections(Pipeline(detector=x), scenes))) for x in (parent, child))
    assert (
        child.card.min_score == pytest.approx(1 / (1 + np.exp(0.3)), abs=0.02) and abs(before - after) <= 0.03 * before
    )
