import cv2
import numpy as np
import onnx
import pytest

from facekit import Face, FacekitError, Pipeline
from facekit.core.image import LazyPhoto, read_image
from facekit.runtime.model_file import ModelFile


def test_runtimes_and_precisions_agree(recogniser, lfw):
    crops = sorted((lfw / "crops").glob("Ab*/*"))
    expected = Pipeline(recogniser, runtime="onnxruntime").embedder.embed_all(crops)
    for settings, least in (({"runtime": "openvino", "precision": "fp32"}, 0.99999), ({}, 0.998)):
        assert (Pipeline(recogniser, **settings).embedder.embed_all(crops) * expected).sum(1).min() > least


def test_yunet_agrees_with_opencv(yunet, shared, portrait):
    reference = cv2.FaceDetectorYN.create(
        str(shared / "data/models/face_detection_yunet_2023mar.onnx"), "", (250, 250), 0.7
    )
    (expected,) = reference.detect(np.ascontiguousarray(read_image(portrait)[..., ::-1]))[1]
    # The first look, before the landmarks are refined.
    (row,) = Pipeline(detector=yunet, precision="fp32").detector.rows(LazyPhoto(portrait))
    face = Face.from_row(row)
    assert [*face.box[:2], *np.ravel(face.landmarks), face.score] == pytest.approx(
        [*expected[:2], *expected[4:]], abs=0.02
    )


def test_mtcnn_agrees_with_facenet_pytorch(mtcnn):
    from facenet_pytorch import MTCNN

    from facekit.jobs.demo import att_photo

    reference, pipeline, misses = MTCNN(), Pipeline(detector=mtcnn), []
    for person in range(1, 11):
        pixels = np.pad(read_image(att_photo(person, 1)), ((30, 30), (30, 30), (0, 0)), "edge")
        expected = reference.detect(pixels.copy(), landmarks=True)[2][0].astype(float)
        misses.append(np.abs(pipeline.detect(pixels)[0].landmarks - expected).mean())
    assert np.mean(misses) < 1.5


def test_a_cache_that_cannot_be_written_only_costs_time(yunet, portrait, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FACEKIT_CACHE", str(tmp_path / "file/cache"))
    assert len(Pipeline(detector=yunet).detect(portrait)) == 1


def test_a_model_cannot_name_other_files_or_code(recogniser, yunet, tmp_path):
    model = onnx.load(recogniser)
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True)
    with pytest.raises(FacekitError, match="other files"):
        ModelFile.open(tmp_path / "split.onnx")
    with pytest.raises(FacekitError, match="unknown detector family"):
        Pipeline(detector=ModelFile.open(yunet).with_card(family="os.system")).detect(np.zeros((9, 9, 3), np.uint8))
