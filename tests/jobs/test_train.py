import copy
import json
import pickle
import shutil

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from facekit.jobs.configuration import compose, config_folder
from facekit.jobs.settings import build, recipe_of, request_of
from facekit.models.soap import Soap
from facekit.network import Network
from facekit.runtime.model_file import ModelFile
from facekit.tasks.kinds import task_for
from facekit.tasks.recognition.module import RecognitionModule

TINY = [
    "backbone.width=0.25",
    "backbone.blocks=[1,1,1,1]",
    "backbone.input_size=[48,48]",
    "batch_size=16",
    "trainer.max_epochs=2",
    "data.holdout=0.3",
]


def zeros(checkpoint):
    return float((Network.load(checkpoint).module.blocks[3].expand[0].weight == 0).float().mean())


def test_a_masked_run_learns_and_leaves_everything(facekit, att, tmp_path):
    shutil.copytree(att, "faces")
    (tmp_path / "faces/nobody").mkdir()
    for clutter in (".DS_Store", "s1/Thumbs.db", "s1/broken.jpg"):
        (tmp_path / "faces" / clutter).write_text("x")
    longer = ["trainer.max_epochs=6", "data.holdout=0.5"]
    outcome = facekit("train", "data.root=faces", "out=run", "pruning=dynamic_mask", *TINY, *longer)
    assert outcome.status == 0 and "Left out faces/s1/broken.jpg" in outcome.err
    losses = [float(line.split("train/loss ")[1][:6]) for line in outcome.err.splitlines() if "train/loss" in line]
    assert losses[-1] < 0.9 * losses[0]
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["pruning"]["mask"]["r_set"] == 0.1
    assert json.loads((tmp_path / "run/metrics.json").read_text())["training"]["val/accuracy"] > 0.5
    assert min(zeros(f"run/{name}.ckpt") for name in ("checkpoints/best", "checkpoints/last", "model")) >= 0.1
    assert ModelFile.open("run/model.onnx").card.calibration.people == 10
    assert facekit("export", "run/checkpoints/best.ckpt", "--out", "best.onnx").status == 0
    assert facekit("verify", att / "s1/1.png", att / "s1/1.png", "--aligned", "--model", "best.onnx").status == 0
    facekit("train", "data.root=faces", "out=run", *TINY).refused("holds another run")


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
        (["backbone.input_size=64"], ["input_size", "[112,112]"]),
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
    assert child["macs"] < 0.9 * parent["macs"] and child["parameters"] < parent["parameters"]


@pytest.mark.parametrize("count", [33, 10])
def test_odd_sizes_train_and_any_labels_become_classes(facekit, att, tmp_path, count):
    files = sorted(att.glob("s[1-6]/*"))[:count]
    (tmp_path / "list.txt").write_text("".join(f"{x} {(1, 7, 900)[i % 3]}\n" for i, x in enumerate(files)))
    settings = ["data.list=list.txt", f"eval.images={att}", "batch_size=32", "out=run"]
    assert facekit("train", "data.root=.", *TINY, *settings).status == 0
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    assert checkpoint["classes"] == ["1", "7", "900"] and checkpoint["global_step"] == 2


def test_whoever_has_a_photo_in_training_is_left_out_of_the_threshold(att, tiny, tmp_path):
    (tmp_path / "list.txt").write_text("s1/1.png Ann\ns2/1.png Bo\n")
    config = compose("train", [f"data.root={att}", f"data.list={tmp_path}/list.txt", f"eval.images={att}"])
    splits = task_for(Network.load(tiny), request_of(config, tmp_path, cutting=False)).splits
    assert set(splits.final.people) - set(splits.tuning.people) == {"s1", "s2"} and "2 photos" in splits.overlap


def test_people_on_both_sides_are_reported_and_give_no_threshold(facekit, att, tiny):
    student = ["experiment=distil", f"teacher={tiny}", "+trainer.max_steps=1", "out=run"]
    outcome = facekit("train", f"data.root={att}", f"eval.images={att}", *TINY, *student)
    assert "20 people are in both" in outcome.err and not ModelFile.open("run/model.onnx").card.calibration


def test_a_lasting_nan_stops_the_run_and_keeps_the_last_good_checkpoint(facekit, att, monkeypatch):
    loss = RecognitionModule.loss
    monkeypatch.setattr(RecognitionModule, "loss", lambda x, batch: loss(x, batch) / (x.current_epoch == 0))
    outcome = facekit("train", f"data.root={att}", *TINY, "out=run")
    assert outcome.status == 2 and "diverged" in outcome.err.splitlines()[-1]
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    assert checkpoint["epoch"] == 0 and all(x.isfinite().all() for x in checkpoint["state_dict"].values())


def test_insightface_s_folder_trains_and_its_sets_are_logged(facekit, att, write_records, tmp_path):
    photos = [(int(file.parent.name[1:]), file.read_bytes()) for file in sorted(att.glob("*/*"))]
    ranges = [([start, start + 6], b"") for start in range(1, 121, 6)]
    write_records(tmp_path / "set/train.rec", [([121, 141], b""), *photos, *ranges])
    pairs = [photos[index + other][1] for index in range(0, 60, 6) for other in (0, 1, 0, 6)]
    (tmp_path / "set/lfw.bin").write_bytes(pickle.dumps((pairs, [True, False] * 10)))
    outcome = facekit("train", "data.root=set", *TINY, "optimizer=sgd", "out=run", "--json")
    assert "84 photos of 14 people" in outcome.err and "val/lfw/accuracy" in outcome.json["training"]
    assert "val/lfw/accuracy" in (tmp_path / "run/metrics.csv").read_text()
    assert len(EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")) == 2


@pytest.mark.parametrize("recipe", sorted(file.stem for file in (config_folder() / "experiment").iterdir()))
def test_every_recipe_builds(recipe):
    config = compose("train", [f"experiment={recipe}"])
    assert recipe_of(config).optimizer([("weight", torch.zeros(2, 2, requires_grad=True))]).defaults["lr"] > 0
    assert not config.head or build(config.head, classes=3, embedding_size=8).scale > 1


def test_soap_goes_on_from_its_state_as_if_unbroken():
    def steps(model, optimizer, count):
        for _ in range(count):
            optimizer.zero_grad()
            optimizer.step(lambda: model(torch.eye(4)).sin().sum().backward())

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.PReLU(6))
    optimizer = Soap(model.named_parameters())
    steps(model, optimizer, 4)
    twin = copy.deepcopy(model)
    resumed = Soap(twin.named_parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    steps(model, optimizer, 4), steps(twin, resumed, 4)
    assert twin[0].weight.equal(model[0].weight) and twin[1].weight.equal(model[1].weight)
