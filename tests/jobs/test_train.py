import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

from facekit.inference.model_file import ModelFile
from facekit.network import Network

TINY = [
    "backbone.width=0.25",
    "backbone.input_size=[48,48]",
    "batch_size=16",
    "trainer.max_epochs=2",
    "data.holdout=0.3",
]


def zeros(checkpoint):
    return float((Network.load(checkpoint).module.blocks[8].expand[0].weight == 0).float().mean())


def test_a_masked_run_learns_and_leaves_everything(facekit, att, tmp_path):
    shutil.copytree(att, "faces")
    (tmp_path / "faces/nobody").mkdir()
    for clutter in (".DS_Store", "s1/Thumbs.db", "s1/broken.jpg"):
        (tmp_path / "faces" / clutter).write_text("x")
    outcome = facekit("train", "data.root=faces", "out=run", "pruning=dynamic_mask", *TINY, "trainer.max_epochs=6")
    assert outcome.status == 0 and "Left out faces/s1/broken.jpg" in outcome.err
    losses = [float(line.split("train/loss ")[1][:6]) for line in outcome.err.splitlines() if "train/loss" in line]
    assert losses[-1] < 0.9 * losses[0]
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["pruning"]["mask"]["r_set"] == 0.4
    assert json.loads((tmp_path / "run/metrics.json").read_text())["training"]["val/accuracy"] > 0.5
    assert min(zeros(f"run/{name}.ckpt") for name in ("checkpoints/best", "checkpoints/last", "model")) >= 0.4
    assert ModelFile.open("run/model.onnx").card.calibration.people == 6
    assert facekit("export", "run/checkpoints/best.ckpt", "--out", "best.onnx").status == 0
    assert facekit("verify", att / "s1/1.png", att / "s1/1.png", "--aligned", "--model", "best.onnx").status == 0
    facekit("train", "data.root=faces", "out=run", *TINY).refused("holds another run")


def test_two_processes_mask_cut_and_export_once(att, tmp_path):
    rows = [f"{file.relative_to(att)},{900 * int(file.parent.name[1:])}\r\n" for file in sorted(att.glob("*/*"))]
    (tmp_path / "list.csv").write_text("".join(rows))
    settings = [
        "trainer.devices=2",
        "trainer.accelerator=cpu",
        "pruning=[dynamic_mask,feature_svd]",
        "budget.macs=0.6",
        "cut.multiple=4",
        "recover.steps=2",
        "finetune.epochs=1",
    ]
    command = [
        shutil.which("facekit", path=os.path.dirname(sys.executable)),
        "train",
        "data=list",
        f"data.root={att}",
        "data.list=list.csv",
        *TINY,
        *settings,
        "--json",
    ]
    parent, child = json.loads(
        subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, timeout=400).stdout.splitlines()[-1]
    ).values()
    (run,) = (tmp_path / "runs").iterdir()
    assert child["macs"] <= 0.6 * parent["macs"] and zeros(run / "model.ckpt") >= 0.4
    assert len(torch.load(run / "checkpoints/last.ckpt")["classes"]) == 14 and (run / "report.html").exists()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["pruning=lottery"], ["pruning=lottery", "feature_svd"]),
        (["epochs=3"], ["epochs"]),
        (["data.root=gone"], ["gone", "no such folder"]),
        (["data.root=."], ["no photos"]),
        (["data.augment=wild"], ["wild", "standard"]),
        (["backbone=timm", "backbone.name=nonesuch"], ["nonesuch"]),
        (["pruning=feature_svd", "pruning.criterion.rate=30"], ["rate", "0 to 1"]),
        (["pruning=dynamic_mask", "budget.macs=0.5"], ["filter method"]),
        (["trainer.precision=quad"], ["quad"]),
        (["trainer.max_epochs=many"], ["many"]),
        (["resume=gone.ckpt"], ["gone.ckpt"]),
    ],
)
def test_bad_settings_get_one_line(facekit, att, overrides, words):
    facekit("train", f"data.root={att}", *overrides).refused(*words)


def test_required_settings_are_named(facekit):
    facekit("train").refused("data.root=")
    facekit("prune").refused("model=", "out=")


def test_a_sweep_gives_a_folder_a_job_and_a_run_resumes(facekit, att, tmp_path):
    common = ["train", f"data.root={att}", *TINY, "--json"]
    assert len(facekit("train", "-m", *common[1:], "out=sweep", "head.scale=16,32", "trainer.max_epochs=1").lines) == 2
    assert [yaml.safe_load((tmp_path / f"sweep/{job}/config.yaml").read_text())["head"]["scale"] for job in (0, 1)] == [
        16,
        32,
    ]
    resume = ["out=sweep/0", "resume=sweep/0/checkpoints/last.ckpt"]
    outcome = facekit(*common, *resume)
    assert "Epoch 2" in outcome.err and "Epoch 1" not in outcome.err and "val/accuracy" in outcome.json["training"]
    assert "other people" in facekit(*common, *resume, "data.holdout=0.5").err


@pytest.mark.parametrize(
    "method",
    [
        ["pruning=gradient_count", "pruning.criterion.coefficient=0.9", "pruning.criterion.action=resize"],
        ["pruning=latency_sensitivity", "budget.macs=0.8", "pruning.criterion.share=0.005"],
    ],
    ids=["gradient_count", "latency_sensitivity"],
)
def test_methods_that_need_the_task_loss_or_a_profile(facekit, att, method):
    quick = ["trainer.max_epochs=1", "finetune.epochs=0", "recover.steps=1", "cut.multiple=2", "cut.steps=1"]
    parent, child = facekit("train", f"data.root={att}", *TINY, *quick, *method, "--json").json.values()
    assert child["macs"] < 0.9 * parent["macs"] and child["calibration"] != parent["calibration"]
