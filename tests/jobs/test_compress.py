"""What `train` and `prune` share: checks before the work, and a verdict after it."""

import json
import shutil
from dataclasses import replace

import pytest

from facekit import FacekitError
from facekit.evaluation import comparison
from facekit.models.onnx_graph.operators import OPERATORS
from facekit.runtime.model_file import ModelFile
from facekit.runtime.sessions.base import Choice

QUICK = ["calibration_images=16", "cut.steps=1", "recover.steps=0", "data.holdout=0.4", "compute.runtime=onnxruntime"]


@pytest.fixture
def prune(facekit, tiny, att):
    return lambda *more: facekit("prune", f"model={tiny}", f"data.root={att}", "out=m.onnx", *QUICK, *more)


@pytest.fixture
def train(facekit, tiny, att):
    brief = ["trainer.max_epochs=1", "finetune.epochs=0", "out=run"]
    return lambda *more: facekit("train", f"model={tiny}", f"data.root={att}", *brief, *QUICK, *more)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["pruning=magnitude", "layers.names=[frist]"], "frist"),
        (["pruning=dynamic_mask", "layers.names=[frist]"], "frist"),
        (["pruning=latency_sensitivity", "profile=gone.json"], "gone.json"),
        (["pruning=magnitude", "budget.macs=0.001"], "out of reach"),
        (["pruning=magnitude", "compute.runtime=abacus"], "abacus"),
    ],
)
@pytest.mark.parametrize("command", ["train", "prune"])
def test_a_bad_setting_is_refused_before_the_photos_are_read(request, contents, command, settings, words):
    request.getfixturevalue(command)(*settings, "data.root=gone").refused(words)
    assert not contents()


def test_a_mask_with_no_targets_is_refused_before_training(facekit, att, contents):
    small = ["backbone.depth=1", "backbone.width=32", "layers.min_params=1e9", "trainer.max_epochs=1"]
    facekit("train", f"data.root={att}", "experiment=vit", "pruning=dynamic_mask", *small).refused("select no layer")
    assert not contents()


@pytest.mark.parametrize("command", ["train", "prune"])
def test_a_missed_latency_is_said_and_both_commands_time_as_asked(request, monkeypatch, tmp_path, command):
    measure = comparison.measure_costs
    monkeypatch.setattr(
        comparison, "measure_costs", lambda *x, **y: [replace(z, latency_ms=1) for z in measure(*x, **y)]
    )
    monkeypatch.setattr("facekit.export.device.time_models", lambda models, *_: [len(x.content) for x in models])
    outcome = request.getfixturevalue(command)(
        "pruning=magnitude", "budget.latency=0.6", "compute.threads=1", "int8=false", "--json"
    )
    child = outcome.json["child"]
    assert child["budget"] == {"kind": "latency", "goal": 0.6, "reached": 1.0, "met": False}
    assert (child["runtime"], child["threads"]) == ("onnxruntime", 1) and "in onnxruntime fp32" in child["verdict"]
    (page,) = tmp_path.rglob("*report.html")
    assert "misses budget.latency=0.6" in outcome.err and "did not learn from any" in page.read_text()


def test_a_latency_budget_spends_int8_first_and_its_result_can_be_worked_on(facekit, prune, att, monkeypatch, tmp_path):
    # The time is the file's size, of which int8 leaves about a third.
    monkeypatch.setattr("facekit.export.device.time_models", lambda models, *_: [len(x.content) for x in models])
    monkeypatch.setattr(
        "facekit.export.device.choose", lambda x, *_: Choice("onnxruntime", "int8" if x.card.quantised else "fp32")
    )
    parent, child = prune("budget.latency=0.5", "recover.steps=2", "--json").json.values()
    assert ModelFile.open("m.onnx").card.quantised and child["macs"] == parent["macs"] and child["agreement"] > 0.99
    assert prune("model=m.onnx", "out=again.onnx", "budget.latency=0.7", "recover.steps=2").status == 0
    again = ModelFile.open("again.onnx")
    assert again.card.quantised and len(again.content) <= 0.7 * len(ModelFile.open("m.onnx").content)
    assert facekit("export", "again.onnx", "--int8", "--images", att, "--out", "q.onnx").status == 0
    assert not list(tmp_path.glob("*.resume"))


def test_int8_can_be_asked_for_with_any_budget_and_must_suit_the_precision(prune):
    parent, child = prune("budget.macs=0.6", "int8=true", "--json").json.values()
    assert ModelFile.open("m.onnx").card.quantised and child["macs"] <= 0.6 * parent["macs"]
    prune("int8=true", "compute.precision=fp32").refused("contradict")
    prune("int8=perhaps").refused("true, false or null")


def test_a_cut_that_removes_nothing_is_an_error_that_keeps_the_training(train, prune, tmp_path):
    nothing = ["pruning=magnitude", "pruning.criterion.rate=0.1"]
    prune(*nothing).refused("removes no channel")
    outcome = train(*nothing)
    assert outcome.status == 2 and "run/dense.onnx" in outcome.err and ModelFile.open("run/dense.onnx").card.parent


def test_a_report_owns_up_to_an_overlap(prune, att, tmp_path):
    child = prune(f"eval.images={att}", "--json").json["child"]
    assert child["budget"]["met"] and "too good: 20 people are in both" in child["verdict"]
    page = (tmp_path / "m.report.html").read_text()
    assert page.index("too good") < page.index("<table>") and "the true-accept rate" in page
    assert not any(claim in page for claim in ("unseen", "did not learn", "none of which"))


def test_a_teacher_that_torch_runs_wrongly_is_refused(facekit, tiny, att, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Tanh", lambda _, x: x.sigmoid())
    small = ["backbone.width=0.25", "backbone.input_size=[32,32]", "+trainer.max_steps=1"]
    facekit("train", "experiment=distil", f"teacher={tiny}", f"data.root={att}", *small).refused("differs from torch")


def test_side_files_replace_nothing_of_another_kind(prune, contents, tmp_path):
    for name in ("m.report.html", "m.report.json"):
        (tmp_path / name).write_text("mine")
        before = contents()
        prune().refused(name)
        assert contents() == before
        (tmp_path / name).unlink()


def test_work_outlives_a_failed_export_and_the_retry(prune, monkeypatch, tmp_path):
    def fail(*_):
        raise FacekitError("no luck")

    with monkeypatch.context() as patch:
        patch.setattr("facekit.jobs.compress.export", fail)
        assert "the weights are in m.pruned.ckpt" in prune().err
    shutil.copy("m.pruned.ckpt", "copy")
    assert prune("model=m.pruned.ckpt", "budget.macs=0.8").status == 0
    assert [x.read_bytes() for x in tmp_path.glob("*.ckpt")] == [(tmp_path / "copy").read_bytes()]
    assert json.loads((tmp_path / "m.report.json").read_text())["child"]["budget"]["met"]


def test_a_sweep_of_budgets_ends_with_one_page(facekit, tiny, att, tmp_path):
    settings = ["data.holdout=0.6", "calibration_images=16", "cut.steps=1", "recover.steps=0", "budget.macs=0.7,0.5"]
    command = ["prune", "-m", f"model={tiny}", f"data.root={att}", "out=m.onnx", *settings]
    (tmp_path / "m.sweep.html").write_text("The user's own")
    facekit(*command).refused("m.sweep.html")
    (tmp_path / "m.sweep.html").unlink()
    header, first, second, _, last = facekit(*command).out.splitlines()[-5:]
    assert "blurred" in header and "macs=0.7" in first and "macs=0.5" in second and last == "Report: m.sweep.html"
    assert (tmp_path / "m-0.onnx").stat().st_size > (tmp_path / "m-1.onnx").stat().st_size
    page = (tmp_path / "m.sweep.html").read_text()
    assert "<th>tiny</th><th>m-0</th><th>m-1</th>" in page and "m-1: budget.macs=0.5" in page
    assert 'alt="Accuracy against latency"' in page and "blurred faces" in page and "Speed-up" in page
