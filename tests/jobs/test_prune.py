import json
import shutil

import numpy as np
import pytest

from facekit import Pipeline
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import evaluate
from facekit.runtime.model_file import ModelFile

QUICK = ["calibration_images=64", "cut.steps=1", "recover.steps=3"]


@pytest.fixture(scope="module")
def strangers(lfw, tmp_path_factory):
    folder = tmp_path_factory.mktemp("strangers")
    for name in (lfw / "unpaired.txt").read_text().split()[:900]:
        shutil.copy(lfw / "crops" / name, folder)
    return folder


def test_without_labels_the_child_still_gets_a_sound_threshold(facekit, recogniser, strangers, lfw, tmp_path):
    outcome = facekit(
        "prune", f"model={recogniser}", f"data.root={strangers}", "data.holdout=0.85", "out=half.onnx", *QUICK
    )
    assert outcome.status == 0 and "Accuracy was not measured" in outcome.out and "Ten-fold" not in outcome.out
    record = json.loads((tmp_path / "half.report.json").read_text())
    parent, child = record["parent"], record["child"]
    assert (
        0.45 < child["macs"] / parent["macs"] <= 0.5 and child["bytes"] < parent["bytes"] and child["agreement"] > 0.6
    )
    assert all(kept % 16 == 0 for _, kept in record["channels"].values())
    card = ModelFile.open("half.onnx").card
    assert (card.parent, card.licence, card.training_data) == ("mobilefacenet", "tests only", "CASIA")
    result = evaluate(Pipeline("half.onnx"), read_protocol(lfw / "pairs-folds-1-3.txt", lfw / "crops"), aligned=True)
    assert result.accuracy > 0.93
    assert np.mean(result.scores.impostor >= card.calibration.threshold) < 2 * card.calibration.far
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "half.onnx",
        "half.report.html",
        "half.report.json",
    ]


def test_a_profile_from_the_device_and_raw_labelled_photos(facekit, recogniser, yunet, lfw, tmp_path):
    for person in sorted((lfw / "photos").iterdir())[:200]:
        shutil.copytree(person, tmp_path / "raw" / person.name)
    assert facekit("bench", "--model", recogniser, "--profile", "device.json").status == 0
    settings = [
        "pruning=latency_sensitivity",
        "profile=device.json",
        "budget.latency=0.8",
        f"data.detector={yunet}",
        "data.holdout=0.4",
    ]
    scoring = [f"eval.pairs={lfw / 'pairs-folds-1-2.txt'}", f"eval.images={lfw / 'crops'}"]
    outcome = facekit(
        "prune", f"model={recogniser}", "data.root=raw", "out=m.onnx", *settings, *scoring, *QUICK, "--json"
    )
    parent, child = outcome.json.values()
    assert "people are in both" in outcome.err
    assert child["macs"] < 0.85 * parent["macs"] and child["accuracy"] > 0.9
    assert child["all_pairs_tar_at_far"]["0.0001"] < parent["all_pairs_tar_at_far"]["0.0001"]
    # The people set aside are too few for its parent's rate, and it gets no looser one.
    assert parent["calibration"] and not child["calibration"]


def test_masks_alone_are_never_called_faster_in_macs(facekit, tiny, att):
    parent, child = facekit(
        "prune",
        f"model={tiny}",
        f"data.root={att}",
        "out=m.onnx",
        "pruning=dynamic_mask",
        "pruning.mask.r_set=0.4",
        "data.holdout=0.3",
        *QUICK,
        "--json",
    ).json.values()
    assert child["macs"] == parent["macs"] and child["zero_weights"] > 0.1


def test_bad_requests_get_one_line(facekit, tiny, yunet, att):
    def prune(*overrides):
        return facekit("prune", f"model={tiny}", f"data.root={att}", "out=m.onnx", "data.holdout=0.3", *overrides)

    prune(f"out={tiny}").refused("the input itself")
    prune("budget.macs=50").refused("budget.macs")
    prune("budget.macs=0.5", "budget.latency=0.5").refused("choose one")
    prune("budget.macs=0.001").refused("out of reach")
    prune(f"model={yunet}", "eval.pairs=pairs.txt").refused("eval.labels")
    prune("model=gone.ckpt").refused("gone.ckpt")
    prune(f"profile={tiny}").refused("not a profile")
