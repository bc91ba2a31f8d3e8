from types import SimpleNamespace

import numpy as np
import pytest

from facekit.core.alignment import TEMPLATE
from facekit.core.image import read_image
from facekit.core.scenes import Scene
from facekit.evaluation import hard_faces
from facekit.evaluation.comparison import compare
from facekit.evaluation.hard_faces import hard_figures, hard_sets, loss_in_words
from facekit.evaluation.hard_scenes import hard_precisions
from facekit.evaluation.pose import TURNED, asymmetry
from facekit.evaluation.protocols import PairSet, from_people
from facekit.evaluation.table import Table
from facekit.evaluation.verification import Evaluation
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.runtime.quantisation import quantise


@pytest.fixture(scope="module")
def cfp(shared):
    """Four frontal photos, then two profiles, of each of 25 people."""
    folders = sorted((shared / "data/cfp/crops").iterdir())[:25]
    files = [file for folder in folders for file in sorted(folder.iterdir())[6:12]]
    return from_people("cfp", files, [file.parent.name for file in files])


@pytest.fixture(autouse=True)
def room_for_every_profile(monkeypatch):
    monkeypatch.setattr(hard_faces, "MOST_FACES", 60)


def is_profile(file):
    return int(file.stem[-2:]) > 10


def test_profiles_are_found_and_side_light_is_no_turn(cfp):
    turned = hard_sets(cfp, (112, 112))["turned"]
    chosen = [is_profile(cfp.images[place]) for place in turned.places]
    assert sum(chosen) >= 45 and np.mean(chosen) > 0.85
    assert all(cfp.people[turned.places[a]] == cfp.people[b] and b not in turned.places for a, b in turned.pairs)
    shade = np.linspace(0.3, 1, 112)[:, None]
    lit = [(read_image(file) * shade).astype(np.uint8) for file in cfp.images if not is_profile(file)]
    assert np.mean([asymmetry(crop) >= TURNED for crop in lit]) < 0.1
    assert asymmetry(np.zeros((112, 96, 3), np.uint8)) == 0


@pytest.mark.parametrize("named", [True, False])
def test_a_loss_on_one_kind_shows_there_alone(cfp, named):
    protocol = cfp if named else PairSet("listed", cfp.images, cfp.pairs, cfp.same)
    sets = hard_sets(protocol, (112, 112))
    parent = np.eye(26, dtype=np.float32)[np.unique(cfp.people, return_inverse=True)[1]]
    child = parent.copy()
    child[sets["turned"].places] = 0
    embedder = SimpleNamespace(embed_all=lambda crops: parent[sets["small"].places])
    results = [Evaluation("model", protocol, rows) for rows in (parent, child)]
    before, after = hard_figures(sets, [embedder] * 2, [parent, child], results)
    assert [before[kind]["tar"] for kind in ("all", "turned", "small", "blurred")] == [1, 1, 1, 1]
    assert [after[kind]["tar"] for kind in ("turned", "small", "blurred")] == [0, 1, 1]
    assert (after["turned"]["agreement"], after["small"]["agreement"]) == (0, 1)
    assert "-100.0 on turned ones, +0.0 on small ones" in loss_in_words(before, after)
    rows = Table.of([{"model": "a", "hard_faces": before}, {"model": "b", "hard_faces": after}]).rows
    assert rows[f"TAR at FAR 1e-{3 if named else 2}, turned faces"] == ["100.00%", "0.00%"]


def test_an_int8_child_meets_a_float_parent_and_frontal_photos_say_nothing_of_turned_ones(uncalibrated, cfp, tmp_path):
    parent, frontal = ModelFile.open(uncalibrated), [file for file in cfp.images if not is_profile(file)][:24]
    child = quantise(parent, frontal[:4], "child", aim=0).model
    comparison = compare(parent, child, frontal, Compute(1, "onnxruntime", "int8"))
    assert [facts["precision"] for facts in comparison.facts] == ["fp32", "int8"]
    hard = comparison.to_json()["child"]["hard_faces"]
    assert hard["turned"] is None and 0.8 < hard["blurred"]["agreement"] < 1
    comparison.write(tmp_path / "page.html")
    for text in (str(comparison), (tmp_path / "page.html").read_text()):
        assert "The loss on turned faces was not measured" in text and "unmeasured" in text


def test_a_detector_that_misses_turned_faces_loses_on_those_alone(cfp):
    # Twenty each of small, frontal and turned faces, side by side.
    sides, lefts = np.repeat([20, 100, 100], 20), 200 * np.arange(60)
    rows = np.c_[lefts, 0 * lefts, lefts + sides, sides, np.linspace(0.5, 1, 60), np.tile(TEMPLATE.ravel(), (60, 1))]
    rows[40:, 9] += 15
    scene = Scene.of(str(cfp.images[0]), rows[:, :4], np.ones(60, bool))
    detectors = [SimpleNamespace(rows=lambda _: rows), SimpleNamespace(rows=lambda _: rows[:30])]
    parent, child = hard_precisions(detectors, [[rows], [rows[:40]]], [scene])
    assert [x["ap"] for x in parent.values()] == pytest.approx([1, 1, 1, 1])
    expected = {"all": 2 / 3, "turned": 0, "small": 1, "blurred": 0.5}
    assert {kind: x["ap"] for kind, x in child.items()} == pytest.approx(expected)
