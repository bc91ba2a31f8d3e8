"""Detectors, through the same commands as recognisers."""

import cv2
import numpy as np
import pytest

from facekit import Pipeline
from facekit.core.image import read_image
from facekit.core.scenes import Scene
from facekit.inference.detectors.base import suppress
from facekit.network import Network
from facekit.runtime.model_file import ModelFile
from facekit.tasks.detection.predictions import Predictions
from facekit.tasks.detection.scene_crops import SceneCrops


@pytest.fixture(params=["yunet", "scrfd"])
def detector(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def faces(lfw, tmp_path):
    """Unlabelled photos."""
    (tmp_path / "faces").mkdir()
    for file in sorted(lfw.glob("photos/*/*"))[:400:10]:
        (tmp_path / "faces" / file.name).write_bytes(file.read_bytes())
    return ["data.root=faces", "data.window=96", "data.holdout=0.2"]


def test_training_decodes_a_batch_as_inference_decodes_each(detector, portraits):
    pixels = np.stack([read_image(photos[0])[:224, 20:212] for photos in portraits.values()])
    network, inference = Network.load(detector), Pipeline(detector=detector, precision="fp32").detector
    found = Predictions.decode(network.module(network.inputs(pixels)), network.card.family, (224, 192)).detections(0.3)
    for picture, rows in zip(pixels, found, strict=True):
        expected = suppress(inference.decode(inference.engine.run(picture[None]), 192, 0.3), inference.overlap)
        assert len(rows) and rows == pytest.approx(expected, abs=0.02)


def test_boxes_and_points_follow_the_pixels(tmp_path):
    picture, points = np.zeros((300, 400, 3), np.uint8), [(120, 130), (180, 130), (150, 160), (125, 185), (175, 185)]
    for point in points:
        cv2.circle(picture, point, 7, (255, 255, 255), -1)
    cv2.imwrite(str(tmp_path / "dots.png"), picture)
    scene = Scene.of(
        str(tmp_path / "dots.png"), np.array([[100, 100, 200, 210]]), np.array([True]), np.reshape(points, (1, 10))
    )
    crops, checked = SceneCrops([scene], 128), 0
    for window, faces in (crops[0, seed] for seed in range(60)):
        for face in faces[
            (faces[:, 4] > 0)
            & (faces[:, 2] - faces[:, 0] > 30)
            & (faces[:, 5:].max(1) < 127)
            & (faces[:, 5:].min(1) > 0)
        ]:
            xs, ys = face[5::2], face[6::2]
            assert window[ys.round().astype(int), xs.round().astype(int)].min() > np.median(window) + 60
            assert xs[0] < xs[1] and xs[3] < xs[4] and face[0] < xs.min() and ys.max() < face[3]
            checked += 1
    assert checked > 20


def test_a_detector_learns_from_scratch_with_a_teacher_s_labels(facekit, faces, yunet, portrait, tmp_path):
    small = ["experiment=detector", "backbone.widths=[8,16,24,24,24]", "backbone.pyramid=16", "trainer.max_epochs=3"]
    facekit("train", *faces, *small).refused("teacher=")
    outcome = facekit("train", *faces, *small, "data.windows_a_photo=32", f"teacher={yunet}", "out=run", "--json")
    assert outcome.json["training"]["val/accuracy"] > 0.3 and outcome.json["training"]["val/landmark_error"] < 0.2
    assert Pipeline(detector="run/model.onnx", min_score=0.2).detect(portrait)
    # Its own file can be pruned in turn.
    quick = ["recover.steps=1", "calibration_images=16", "cut.steps=1", "cut.multiple=4", "budget.macs=0.7"]
    marked = "".join(f"# {file.name}\n80 70 90 115\n" for file in (tmp_path / "faces").iterdir())
    (tmp_path / "labels.txt").write_text(marked)
    assert facekit("prune", "model=run/model.onnx", *faces, "out=less.onnx", *quick, "data.list=labels.txt").status == 0


def test_an_import_is_fine_tuned_on_boxes_and_keeps_its_landmarks(facekit, detector, wider, tmp_path):
    lines = (wider / "wider_face_val_bbx_gt.txt").read_text().split("\n")
    end = [index for index, line in enumerate(lines) if line.endswith(".jpg")][-12]
    (tmp_path / "labels.txt").write_text("\n".join(lines[end:]))
    data = [f"data.root={wider}/images", "data.list=labels.txt", "data.window=96", "trainer.max_epochs=2"]
    outcome = facekit("train", "experiment=finetune_detector", f"model={detector}", *data, "out=run", "--json")
    parent, child = outcome.json.values()
    assert child["ap"]["all"] > parent["ap"]["all"] - 0.1 and 0 < child["landmark_shift"] < 0.05


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("yunet", ["pruning=dynamic_mask", "pruning.mask.r_set=0.5"]),
        ("scrfd", ["pruning=gradient_count", "budget.macs=0.8", "int8=true"]),
        ("yunet", ["pruning=feature_svd"]),
        (
            "scrfd",
            [
                "pruning=latency_sensitivity",
                "pruning.criterion.max_loss=0.3",
                "pruning.criterion.step=0.5",
                "pruning.criterion.share=0.025",
                "pruning.criterion.initial_rate=0.15",
            ],
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else x[0],
)
def test_every_method_prunes_a_detector(facekit, faces, request, portrait, recogniser, tmp_path, family, method):
    quick = ["recover.steps=30", "batch_size=8", "calibration_images=32", "cut.steps=1", "cut.multiple=4"]
    outcome = facekit(
        "prune", f"model={request.getfixturevalue(family)}", *faces, "out=less.onnx", *quick, *method, "--json"
    )
    parent, child = outcome.json.values()
    assert child["zero_weights"] > 0.3 if "mask" in method[0] else child["macs"] < parent["macs"]
    card = ModelFile.open("less.onnx").card
    assert card.family == family and card.quantised == ("int8=true" in method)
    assert Pipeline(recogniser, "less.onnx", min_score=0.3).detect(portrait)
    assert "Where they differ most" in (tmp_path / "less.report.html").read_text()


def test_what_cannot_be_done_is_named(facekit, faces, mtcnn, yunet, recogniser):
    facekit("prune", f"model={mtcnn}", *faces, "out=x.onnx").refused("mtcnn")
    facekit("prune", f"model={yunet}", *faces, "out=x.onnx", "data.window=100").refused("multiple of 32")
    facekit("train", "experiment=detector", *faces, f"teacher={recogniser}").refused("cannot teach")
