"""A run never costs the user a file, and takes a path for what it is."""

import os
import shutil
from importlib.metadata import version

import pytest
import torch

from facekit.jobs.configuration import compose


@pytest.fixture
def train(facekit, tiny, att):
    brief = ["trainer.max_epochs=2", "data.holdout=0.3", "compute.runtime=onnxruntime", "out=run"]
    return lambda *more: facekit("train", f"model={tiny}", f"data.root={att}", *brief, *more)


@pytest.mark.parametrize("name", ["config.yaml", "report.html", "metrics.csv", "dense.onnx", "checkpoints/best.ckpt"])
@pytest.mark.parametrize("resume", ["null", "auto"])
def test_the_user_s_own_files_stay(train, contents, tmp_path, name, resume):
    (tmp_path / "run" / name).parent.mkdir(parents=True)
    (tmp_path / "run" / name).write_text("mine")
    before = contents()
    train(f"resume={resume}").refused(name.split("/")[0])
    assert contents() == before


def test_a_refused_resume_changes_nothing(train, contents):
    assert train().status == 0
    shutil.copy("run/checkpoints/last.ckpt", "elsewhere.ckpt")
    before = contents()
    for setting, words in {
        "data.holdout=0.5": "other people",
        "optimizer=sgd": "trained with AdamW",
        "head=subcentre": "centres of another size",
        "head=adaface": "another backbone or head",
        "trainer.max_epochs=1": "past trainer.max_epochs",
        "resume=run/model.ckpt": "holds only a model",
        "resume=elsewhere.ckpt": "holds another run",
    }.items():
        outcome = train("resume=auto", setting)
        assert outcome.status == 2 and words in outcome.err and contents() == before, setting


def test_a_run_that_died_in_its_first_epoch_can_start_again(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.AdamW, "zero_grad", lambda *_: 1 / 0)
        assert train().status == 2
    assert train("resume=auto").status == 0


def test_a_run_is_repeated_from_its_folder(facekit, train, tmp_path):
    assert train("head=cosface", "seed=3", "logger=csv", "+trainer.log_every_n_steps=1").status == 0
    assert facekit("train", "--repeat", "run", "out=again").status == 0
    first, again = (torch.load(f"{name}/checkpoints/last.ckpt")["state_dict"] for name in ("run", "again"))
    assert all(first[key].equal(again[key]) for key in first) and sorted(os.listdir()) == ["again", "run"]
    assert (tmp_path / "again/config.yaml").read_text().startswith(f"# facekit {version('facekit')}, torch")
    assert "step/lr" in (tmp_path / "again/metrics.csv").read_text() and not (tmp_path / "again/tensorboard").exists()
    facekit("train", "--repeat", "gone").refused("gone/config.yaml")
    train("+trainer.logger=true", "out=other").refused("logger=[csv,wandb]")


PATHS = ["Fotos (1)", "josé", "2024_01", "007", "1e3", "true", "a,b", "it's", "a=b", "[x]", "{x}", "C:\\faces\\"]


@pytest.mark.parametrize("path", PATHS)
def test_a_path_is_taken_as_it_is(path):
    config = compose("train", [f"{key}={path}" for key in ("data.root", "out", "model", "eval.pairs")])
    assert [config.data.root, config.out, config.model, config.eval.pairs] == [path] * 4


def test_hydra_s_own_spellings_still_hold():
    config = compose("train", ["data.root='a b'", "model=null", "teacher=a\\(1\\)", "out=${data.root}/é"])
    assert (config.data.root, config.model, config.teacher, config.out) == ("a b", None, "a(1)", "a b/é")
    assert compose("train", ["also_score=[josé.bin, 1_0]"]).also_score == ["josé.bin", "1_0"]


def test_paths_on_the_command_line_and_in_a_sweep(facekit, train, att, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("Fotos (1)", "2024_01"):
        (tmp_path / name).symlink_to(att)
    outcome = train("data.root=Fotos (1),2024_01", "out=~/josé", "trainer.max_epochs=1", "--multirun")
    heading, *rows = outcome.out.splitlines()[-3:]
    assert "Ten-fold accuracy" in heading and [row.split("  ")[0] for row in rows] == [
        "0 data.root='Fotos (1)'",
        "1 data.root='2024_01'",
    ]
    assert "root: '2024_01'" in (tmp_path / "home/josé/1/config.yaml").read_text()
    assert not (tmp_path / "~").exists()
