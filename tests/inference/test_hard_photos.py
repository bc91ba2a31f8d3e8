"""Turned, spoilt and mislabelled-as-aligned photos."""

import pickle

import cv2
import numpy as np
import pytest

from facekit import Face, FacekitError, Gallery, Pipeline
from facekit.core.errors import NoFaceError
from facekit.core.image import read_image
from facekit.evaluation.degrading import shaken
from facekit.evaluation.photo_calibration import calibrate_on_photos
from facekit.evaluation.subjects import CropSource
from facekit.inference import quality


def turned(pixels, degrees):
    return cv2.warpAffine(pixels, cv2.getRotationMatrix2D((125, 125), degrees, 1), (250, 250))


def small(pixels, side):
    return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA)


SPOILT = {
    "blur": (lambda x: cv2.GaussianBlur(x, (0, 0), 5), quality.BLURRED),
    "shake": (lambda x: shaken(x, 21, 0), quality.BLURRED),
    "shake upwards": (lambda x: shaken(x, 21, 90), quality.BLURRED),
    "burnt out": (lambda x: cv2.convertScaleAbs(x, alpha=3), quality.BURNT_OUT),
    "tiny": (lambda x: small(x, 42), quality.SMALL),
    "dark": (lambda x: x // 20, quality.FAINT),
    "noise": (lambda x: (x + np.random.default_rng(0).normal(0, 50, x.shape)).clip(0, 255).astype("u1"), quality.NOISY),
    "pixelated": (lambda x: cv2.resize(small(x, 28), (250, 250), interpolation=cv2.INTER_NEAREST), quality.FLAT),
}


@pytest.fixture(scope="module")
def strangers(lfw):
    return [read_image(min(person.iterdir())) for person in sorted((lfw / "photos").iterdir())[:24]]


@pytest.mark.parametrize("detector", ["yunet", "scrfd"])
@pytest.mark.parametrize("degrees", [30, 45, 90, 135, 180, 270])
def test_a_turned_face_is_its_upright_self(request, recogniser, portraits, detector, degrees):
    pipeline = Pipeline(recogniser, request.getfixturevalue(detector))
    for photo, *_ in portraits.values():
        result = pipeline.verify(photo, turned(read_image(photo), degrees))
        assert result.same and result.similarity > 0.8
        assert np.reshape(result.faces[1].box, (2, 2)).mean(0) == pytest.approx((125, 125), abs=20)


def test_every_face_of_a_photo_on_its_side_is_found(pipeline, portraits):
    first, *others = (read_image(person[0]) for person in portraits.values())
    photo = np.full((900, 1200, 3), 110, np.uint8)
    photo[:750, :750] = cv2.resize(first, (750, 750))
    for index, other in enumerate(others):
        photo[300 * index : 300 * index + 100, 900:1000] = small(other, 100)
    (_, upright), (_, sideways) = pipeline.embed(photo), pipeline.embed(np.rot90(photo))
    assert len(upright) == len(sideways) == 4 and (upright @ sideways.T).max(1).min() > 0.85


def test_the_size_of_a_photo_hardly_moves_its_embedding(pipeline, portraits):
    photos = [read_image(photo) for person in portraits.values() for photo in person]
    doubled = [cv2.resize(photo, (500, 500), interpolation=cv2.INTER_CUBIC) for photo in photos]
    assert np.mean([pipeline.verify(a, b).similarity for a, b in zip(photos, doubled, strict=True)]) > 0.95


@pytest.mark.parametrize("kind", SPOILT)
def test_spoilt_strangers_do_not_match_and_the_reason_is_given(pipeline, strangers, kind, tmp_path):
    spoil, reason = SPOILT[kind]
    photos = list(map(spoil, strangers))
    with Gallery(tmp_path / "g.db", pipeline) as gallery:
        results = gallery.enroll_all([(str(index), photo) for index, photo in enumerate(photos[:12])])
        assert any(reason in (result.error or "") for result in results)
        assert not any(match.name for photo in photos[12:] for _, match in gallery.identify(photo))


@pytest.mark.parametrize("model", ["sface", "edgeface", "uncalibrated"])
def test_any_recogniser_passes_faces_and_refuses_what_is_none(request, model, lfw, wider):
    raw, crops = (
        Pipeline(request.getfixturevalue(model)),
        [min(x.iterdir()) for x in sorted((lfw / "crops").iterdir())[:70]],
    )
    found = calibrate_on_photos(raw.embedder, CropSource(raw, True), crops[20:], list(map(str, range(50))), None, "lfw")
    pipeline = Pipeline(raw.embedder.model.with_card(calibration=found.calibration))
    assert not any(x.embed(crop, aligned=True)[0][0].problem for crop in crops[:20] for x in (raw, pipeline))
    corners = [small(read_image(x)[:150, :150], 112) for x in sorted(wider.glob("images/*/*.jpg"))[:20]]
    assert sum(bool(pipeline.embed(corner, aligned=True)[0][0].problem) for corner in corners) >= 16


@pytest.mark.usefixtures("with_models")
def test_a_face_that_cannot_be_judged_in_each_command(facekit, portrait):
    cv2.imwrite("soft.png", cv2.GaussianBlur(cv2.imread(str(portrait)), (0, 0), 5))
    facekit("verify", portrait, "soft.png").refused("soft.png", "cannot be judged", "sharper")
    facekit("enroll", "g.db", "soft.png", "--name", "a", "--force").refused("soft.png", "cannot be judged")
    assert facekit("enroll", "g.db", portrait, "--name", "a", "--json").json["quality"] > 0.8
    (face,) = facekit("identify", "g.db", "soft.png", "--json").json["faces"]
    assert (face["name"], face["problem"]) == (None, quality.BLURRED) and face["quality"] < 0.5


def test_two_poor_faces_need_a_higher_score_than_a_poor_and_a_good_one(pipeline, portraits):
    first, second, _ = map(read_image, next(iter(portraits.values())))
    soft = [cv2.GaussianBlur(photo, (0, 0), 1.8) for photo in (first, second)]
    stored = pipeline.embedder.model.card.calibration.threshold
    assert stored <= pipeline.verify(soft[0], second).threshold < pipeline.verify(*soft).threshold - 0.03
    assert pipeline.verify(*soft, threshold=0.25).threshold == 0.25


def test_photos_that_are_no_crops_are_refused_by_name(pipeline, portraits, lfw):
    for name, (photo, *_) in portraits.items():
        crop = read_image(lfw / "crops" / name / photo.name)
        assert pipeline.verify(crop, cv2.resize(crop, (224, 224)), aligned=True)
        with pytest.raises(FacekitError, match=f"{photo.name}: is not an aligned crop"):
            pipeline.verify(crop, photo, aligned=True)
        for wrong in (small(read_image(photo), 112), crop[::-1, ::-1], np.rot90(crop)):
            with pytest.raises(FacekitError, match=r"not an aligned crop|cannot be judged"):
                pipeline.verify(crop, wrong, aligned=True)


@pytest.mark.usefixtures("with_models")
def test_no_command_takes_photos_for_crops(facekit, lfw, portrait):
    for command in (("calibrate", "--out", "m.onnx", "--images"), ("evaluate", "--images")):
        facekit(*command, lfw / "photos", "--aligned").refused("is not an aligned crop")
    for command in (("embed", "--out", "e.npz"), ("enroll", "g.db")):
        facekit(*command, portrait, "--aligned").refused(portrait.name, "is not an aligned crop")


def test_profiles_pass_as_crops(pipeline, shared):
    profiles = [
        photo
        for person in sorted((shared / "data/cfp/crops").iterdir())[:15]
        for photo in sorted(person.iterdir())[10:]
    ]
    results = [x for _, x in pipeline.each(lambda photo: pipeline.embed_subject(photo, aligned=True), profiles)]
    assert len(results) == 60 and sum(isinstance(x, FacekitError) for x in results) <= 3


def test_a_pipeline_can_be_pickled_after_use(pipeline, portrait):
    expected = pipeline.embed_subject(portrait)[1]
    assert pickle.loads(pickle.dumps(pipeline)).embed_subject(portrait)[1] == pytest.approx(expected, abs=1e-5)


def test_a_pipeline_takes_a_detector_object(pipeline, recogniser, portrait):
    face, expected = pipeline.embed_subject(portrait)

    class Fixed:
        def detect(self, pixels):
            return [Face(face.box, 0.5, face.landmarks)] if pixels.any() else []

    for detector in (Fixed(), pipeline.detector):
        assert Pipeline(recogniser, detector).embed_subject(portrait)[1] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(NoFaceError):
        Pipeline(recogniser, Fixed()).embed_subject(np.zeros((99, 99, 3), np.uint8))
