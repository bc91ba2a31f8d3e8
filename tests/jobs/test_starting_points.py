"""Every kind of backbone, and runs that start from a trained model or learn from one."""

import shutil
from collections import Counter

import pytest
import timm
import torch

from facekit.export.to_onnx import export
from facekit.jobs import settings
from facekit.jobs.configuration import compose
from facekit.network import Network
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import count_parameters
from facekit.tasks.kinds import task_for
from facekit.training.cut_callback import CutCallback
from facekit.training.trainer import make_trainer

TIMM = ["backbone=timm", "backbone.pretrained=false"]
BACKBONES = {
    "mobilefacenet": ["backbone.stream=2", "backbone.blocks=[1,1,1,1]"],
    **{f"iresnet{depth}": ["backbone=iresnet", f"backbone.depth={depth}"] for depth in (18, 50)},
    "timm_resnet": [*TIMM, "backbone.name=test_resnet"],
    "timm_vit": [*TIMM, "backbone.name=test_vit"],
    "vit": ["backbone=vit", "backbone.depth=2", "backbone.width=64"],
    "inception": ["backbone=inception", "backbone.input_size=[80,80]"],
    "compact": ["backbone=compact", "backbone.input_size=[80,80]", "backbone.blocks=[0,1,0]", "backbone.width=0.5"],
    "onnx": [],
    "own": ["backbone._target_=own_net.Net", "~backbone.width", "~backbone.stream", "~backbone.blocks"],
}
OWN = """
from torch import nn
class Net(nn.Sequential):
    def __init__(self, input_size, embedding_size):
        super().__init__(nn.Conv2d(3, 64, 8, 8), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.ReLU(),
                         nn.Conv2d(64, embedding_size, input_size[0] // 8), nn.Flatten())
"""


@pytest.mark.parametrize("name", BACKBONES)
def test_every_backbone_trains_prunes_and_exports(att, tmp_path, request, monkeypatch, name):
    """The steps of `facekit train pruning=magnitude`, without its second export and its report."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_net.py").write_text(OWN)
    quick = ["+trainer.max_steps=2", "batch_size=4", "optimizer.lr=1e-5", "data.holdout=0.2", "recover.steps=0"]
    cut = ["pruning=magnitude", "cut.refit=false", "backbone.input_size=[32,32]", *BACKBONES[name]]
    config = compose("train", [f"data.root={att}", *quick, *cut])
    start = Network.load(request.getfixturevalue("recogniser")) if name == "onnx" else None
    network = settings.network_of(config, name, start)
    first, weights = next(network.module.parameters()), sum(map(torch.numel, network.module.parameters()))
    untrained = first.detach().clone()
    training = settings.training_of(config, settings.recipe_of(config), None)
    module = task_for(network, settings.request_of(config, tmp_path, False, training)).module(training)
    cutting = CutCallback(settings.pruner_of(config), calibration_images=4)
    trainer = make_trainer(tmp_path, [cutting], **config.trainer)
    monkeypatch.setattr(trainer, "save_checkpoint", lambda *_: None)
    trainer.fit(module)
    # `export` compares both runtimes with torch.
    assert not first.equal(untrained) and count_parameters(export(module.network).parse()) < 0.99 * weights


def test_pretrained_weights_get_their_own_scaling(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _, **settings: create(name, False, **settings))
    for stage in ("null", "1"):
        config = compose(
            "train", ["data.root=.", "backbone=timm", "backbone.input_size=[32,32]", f"backbone.stage={stage}"]
        )
        white = settings.network_of(config, "").inputs(torch.full((1, 1, 1, 3), 255, dtype=torch.uint8))
        assert white.flatten().tolist() == pytest.approx([0.515 / 0.229, 0.544 / 0.224, 0.594 / 0.225], abs=1e-4)


@pytest.fixture
def fifty_people(lfw, tmp_path):
    counts = Counter(line.split("/")[0] for line in (lfw / "train-outside-folds-1-3.txt").read_text().split()[::2])
    for person in [name for name, count in counts.items() if count == 4][:50]:
        shutil.copytree(lfw / "crops" / person, tmp_path / "people" / person)
    return "data.root=people"


def test_a_fine_tune_that_harms_keeps_the_parent(facekit, recogniser, fifty_people):
    ruinous = ["optimizer.lr=0.3", "trainer.max_epochs=1"]
    outcome = facekit(
        "train", "experiment=finetune", f"model={recogniser}", fifty_people, "out=run", *ruinous, "--json"
    )
    assert "140 photos of 35 people" in outcome.err and "worse (" in outcome.json["child"]["verdict"]
    parent, kept, tuned = (ModelFile.open(x) for x in (recogniser, "run/model.onnx", "run/tuned.onnx"))
    # Galleries know a model by its fingerprint.
    assert (kept.card, kept.fingerprint) == (parent.card, parent.fingerprint)
    assert (tuned.card.licence, tuned.card.training_data) == ("tests only", "CASIA; people")


def test_a_fine_tune_that_helps_is_kept(facekit, att):
    tiny = [
        "backbone.width=0.25",
        "backbone.blocks=[1,1,1,1]",
        "backbone.input_size=[32,32]",
        "+trainer.max_steps=1",
        "optimizer.lr=0",
    ]
    assert facekit("train", f"data.root={att}", "out=raw", *tiny).status == 0
    tune = ["experiment=finetune", "model=raw/model.ckpt", "freeze_norm=false", "optimizer.lr=0.03"]
    parent, child = facekit("train", f"data.root={att}", "out=run", *tune, "--json").json.values()
    assert child["eer"] < parent["eer"] and ModelFile.open("run/model.onnx").card.parent == "raw"


def test_a_student_learns_its_teacher_s_embeddings_without_labels(facekit, recogniser, att):
    student = [
        "backbone.width=0.25",
        "backbone.input_size=[32,32]",
        "backbone.embedding_size=64",
        "backbone.blocks=[1,1,1,1]",
        "batch_size=16",
    ]
    settings = ["experiment=distil", f"teacher={recogniser}", "data.labelled=false", "trainer.max_epochs=15"]
    outcome = facekit("train", f"data.root={att}", "out=run", *student, *settings, "--json")
    assert outcome.json["training"]["val/accuracy"] > 0.25
    assert Network.load("run/model.ckpt").embedding_size == 128
    assert ModelFile.open("run/model.onnx").card.licence == "tests only"
