import shutil
from dataclasses import replace

import numpy as np
import pytest

from facekit import FacekitError, Gallery, Pipeline
from facekit.core.calibration import caution
from facekit.evaluation.calibration import calibrate_embeddings
from facekit.evaluation.impostors import Impostors
from facekit.evaluation.inheritance import calibrate_child
from facekit.evaluation.protocols import from_people
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


def photos_of(people, each, seed=0, crowd=0.0):
    random = np.random.default_rng(seed)
    centres = unit(random.normal(size=(people, 1, 96))) + crowd * np.eye(96)[0]
    rows = unit(centres + 0.6 * unit(random.normal(size=(people, each, 96)))).reshape(-1, 96)
    return rows, np.repeat(np.arange(people), each)


def rate(rows, calibration):
    rises = caution(rows, np.ones(len(rows)), calibration.threshold, calibration.crowds)
    return np.mean((rows @ rows.T - rises @ rises.T)[np.triu_indices(len(rows), 1)] >= calibration.threshold)


def test_thresholds_agree_with_a_plain_weighted_count(monkeypatch):
    labels = np.random.default_rng(0).integers(60, size=300)
    rows = photos_of(300, 1)[0]
    a, b = np.nonzero(labels[:, None] < labels)
    weights = 1 / (np.bincount(labels)[labels[a]] * np.bincount(labels)[labels[b]])
    for kept in (10**6, 5000):
        monkeypatch.setattr("facekit.evaluation.impostors.KEPT", kept)
        for far in (0.05, 0.01, 0.002):
            threshold = Impostors.of(rows, rows, labels).threshold_at(far)
            assert np.average((rows @ rows.T)[a, b] >= threshold, weights=weights) == pytest.approx(far, abs=6e-4)


def test_the_stated_range_holds_the_rate_on_other_people():
    others, inside = photos_of(1500, 1, seed=99)[0], 0
    for seed in range(20):
        calibration = calibrate_embeddings(*photos_of(90, 2, seed), 1e-3).calibration
        low, high = calibration.far_range
        inside += low <= rate(others, calibration) <= high < 5e-3
    assert inside >= 18


def test_the_evidence_is_people():
    assert calibrate_embeddings(*photos_of(200, 1)).calibration.far == 1e-3
    with pytest.raises(FacekitError, match="needs 246 people, and there are 2"):
        calibrate_embeddings(*photos_of(2, 180), 1e-4)


def test_label_errors_are_named_and_do_not_move_the_threshold():
    rows, labels = photos_of(260, 4)
    clean = calibrate_embeddings(rows, labels)
    labels[:2], labels[40], rows[80] = 999, 50, rows[120]
    spoilt = calibrate_embeddings(rows, labels)
    assert len(clean.label_errors) <= 1
    assert spoilt.calibration.threshold == pytest.approx(clean.calibration.threshold, abs=0.01)
    found = {(x.kind, *sorted(labels[list(x.photos)].tolist())) for x in spoilt.label_errors}
    assert found >= {("same person", 0, 999), ("wrong folder", 10, 50), ("same photo", 20, 30)}


def test_a_crowd_gets_a_higher_threshold_and_ordinary_faces_do_not():
    adults, infants = photos_of(900, 1)[0], photos_of(100, 1, seed=1, crowd=1)[0]
    plain, mixed = (calibrate_embeddings(x, range(len(x))).calibration for x in (adults, np.r_[adults, infants]))
    other_infants = photos_of(300, 1, seed=2, crowd=1)[0]
    assert rate(other_infants, replace(plain, crowds=None)) > 0.3 and rate(other_infants, mixed) < 0.01
    assert mixed.threshold == pytest.approx(plain.threshold, abs=0.02)
    assert rate(other_infants, plain) <= rate(other_infants, replace(plain, crowds=None))
    # No stored mean is one person's embedding.
    assert (adults @ unit(mixed.crowds.means).T).max() < 0.7


@pytest.fixture(scope="module")
def people(lfw):
    """People that the `recogniser` fixture was not calibrated on, with three photos each."""
    folders = [sorted(person.iterdir()) for person in sorted((lfw / "crops").iterdir())[-700:]]
    return [photos[:3] for photos in folders if len(photos) >= 3][:90]


def lay_out(root, photos, folder_of):
    for index, photo in enumerate(photos):
        (root / str(folder_of(index))).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, root / str(folder_of(index)) / f"{index}.jpg")


class TestCommand:
    @pytest.fixture
    def calibrate(self, facekit, edgeface):
        return lambda folder, model=edgeface: facekit(
            "calibrate", "--model", model, "--images", folder, "--aligned", "--out", "m.onnx", "--json"
        )

    def test_one_photo_each_and_a_person_in_two_folders(self, calibrate, people, tmp_path):
        lay_out(tmp_path / "in", [photos[0] for photos in people], lambda index: index)
        clean = calibrate("in").json
        assert (clean["far"], clean["tar"], clean["label_errors"]) == (1e-3, None, [])
        assert clean["people"] + clean["left_out"] == 90
        lay_out(tmp_path / "in", people[7][1:], lambda _: "again")
        spoilt = calibrate("in")
        assert "7 and again look like one person" in spoilt.err
        assert spoilt.json["threshold"] == pytest.approx(clean["threshold"], abs=0.02)

    def test_folders_that_are_not_people_store_nothing(self, calibrate, people, tmp_path):
        lay_out(tmp_path / "days", [photo for photos in people[:40] for photo in photos], lambda index: index % 20)
        calibrate("days").refused("days or groups")
        assert not (tmp_path / "m.onnx").exists()

    @pytest.mark.parametrize("scaling", [{"mean": 0, "std": 1}, {"mean": 127.5, "std": 255**2}])
    def test_the_wrong_scaling_stores_nothing(self, calibrate, edgeface, people, tmp_path, scaling):
        lay_out(tmp_path / "in", [photo for photos in people[:20] for photo in photos], lambda index: index // 3)
        ModelFile.open(edgeface).with_card(**scaling).save("wrong.onnx")
        calibrate("in", "wrong.onnx").refused("scaling")
        assert not (tmp_path / "m.onnx").exists()

    def test_evaluate_gives_the_deployed_errors_by_group(self, facekit, recogniser, people, tmp_path):
        photos = [photo for photos in people[:24] for photo in photos]
        lay_out(tmp_path / "tree", photos, lambda index: f"{'AB'[index // 36]}/{index // 3}")
        lay_out(tmp_path / "albums", photos[:36], lambda index: f"{index // 3}/{index % 2}")
        rows = [f"{photo};{photo.parent.name};{'AB'[index // 36]}" for index, photo in enumerate(photos)]
        (tmp_path / "list.csv").write_text("\n".join(["Photo;Person;Group", *rows]))
        tree, listed, albums = (
            facekit("evaluate", "--model", recogniser, "--images", source, "--aligned", "--json").json["at_threshold"]
            for source in ("tree", "list.csv", "albums")
        )
        assert albums["groups"] == {} and list(tree["groups"]) == list(listed["groups"]) == ["A", "B"]
        pipeline = Pipeline(recogniser)
        pairs = [(x[a], x[b]) for x in people[:12] for a, b in ((0, 1), (0, 2), (1, 2))]
        rejected = np.mean([not pipeline.verify(*pair, aligned=True) for pair in pairs])
        for figures in (tree["groups"]["A"], listed["groups"]["A"]):
            assert figures["false_reject_rate"] == pytest.approx(rejected) and figures["false_accept_rate"] < 0.01
            assert figures["open_set"]["enrolled"] == 6 and figures["open_set"]["named"] > 0.6


class TestChildren:
    @pytest.fixture(scope="class")
    def parent(self, recogniser):
        return ModelFile.open(recogniser)

    @pytest.fixture(scope="class")
    def raw_child(self, parent):
        return ModelFile.in_memory(parent.parse(), replace(parent.card.child("child"), mean=110.0))

    @pytest.fixture(scope="class")
    def child(self, parent, raw_child, people):
        return calibrate_child(parent, raw_child, [str(photos[0]) for photos in people], Compute())

    def test_its_parents_rate_or_none(self, parent, raw_child, child, people):
        assert child.card.calibration.far == 1e-3
        assert child.card.calibration.threshold >= parent.card.calibration.threshold
        few = [str(photo) for photos in people[:27] for photo in photos]
        for unseen in (few, from_people("few", few, [photo.split("/")[-2] for photo in few])):
            assert calibrate_child(parent, raw_child, unseen, Compute()).card.calibration is None

    def test_an_unreadable_crop_is_named(self, parent, raw_child, people):
        with pytest.raises(FacekitError, match=r"gone\.jpg"):
            calibrate_child(parent, raw_child, ["gone.jpg", *(str(photos[0]) for photos in people)], Compute())

    def test_a_gallery_serves_parent_and_child_but_no_other_model(self, parent, raw_child, child, people, tmp_path):
        def named(model, photo):
            with Gallery(tmp_path / "g.db", Pipeline(model)) as gallery:
                return gallery.match(*gallery.pipeline.embed(photo, aligned=True))[0].name

        for name, model, photos in (("by parent", parent, people[0]), ("by child", child, people[1])):
            with Gallery(tmp_path / "g.db", Pipeline(model)) as gallery:
                gallery.enroll(name, *photos[:2], aligned=True)
        for model in (parent, child):
            assert [named(model, photos[2]) for photos in people[:3]] == ["by parent", "by child", None]
        with pytest.raises(FacekitError, match="was enrolled with mobilefacenet"):
            named(raw_child, people[0][2])
