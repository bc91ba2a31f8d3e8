"""Every kind of backbone, and runs that start from a trained model or learn from one."""

import shutil
from collections import Counter

import pytest
import torch

from facekit.export.to_onnx import export
from facekit.jobs import settings
from facekit.jobs.configuration import compose
from facekit.models.backbones.face_vit import FaceVit
from facekit.models.backbones.iresnet import IResNet
from facekit.models.backbones.mobilefacenet import MobileFaceNet
from facekit.network import Network
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import count_parameters
from facekit.tasks.kinds import task_for
from facekit.training.cut_callback import CutCallback
from facekit.training.trainer import make_trainer

TIMM = ["backbone=timm", "backbone.pretrained=false"]
BACKBONES = {
    "mobilefacenet": ["backbone.stream=2", "backbone.blocks=[1,1,1,1]"],
    **{f"iresnet{depth}": ["backbone=iresnet", f"backbone.depth={depth}"] for depth in (18, 34, 50, 100)},
    "timm_resnet": [*TIMM, "backbone.name=test_resnet"],
    "timm_vit": [*TIMM, "backbone.name=test_vit"],
    "vit": ["backbone=vit", "backbone.depth=2", "backbone.width=64"],
    "inception": ["backbone=inception", "backbone.input_size=[80,80]"],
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


def mbf_names(blocks):
    """arcface_torch's names for the layers of its MobileFaceNet, in order."""
    unit, linear = ["layers.0", "layers.1", "layers.2"], ["layers.0", "layers.1"]
    block = [f"layers.{index}.{x}" for index, parts in enumerate((unit, unit, linear)) for x in parts]
    runs = [[f"layers.{index}.{x}" for index in range(count) for x in block] for count in blocks]
    stages = [unit, unit if blocks[0] == 1 else runs[0], block, runs[1], block, runs[2], block, runs[3]]
    names = [f"layers.{index}.{x}" for index, stage in enumerate(stages) for x in stage]
    ending = ["layers.0.layers.0", "layers.0.layers.1", "layers.2", "layers.3"]
    return [*names, *(f"conv_sep.{x}" for x in unit), *(f"features.{x}" for x in ending)]


@pytest.mark.parametrize("kind", ["r18", "mbf", "mbf_large", "vit"])
def test_arcface_torch_s_files_load(tmp_path, kind):
    if kind.startswith("mbf"):
        blocks = (1, 4, 6, 2) if kind == "mbf" else (2, 8, 12, 4)
        module = MobileFaceNet(embedding_size=512, stream=2 * blocks[0], blocks=blocks)
        layers = [layer for layer in module.modules() if not list(layer.children())]
        saved = {
            f"{name}.{key}": value.flatten(1) if name == "features.layers.2" else value
            for name, layer in zip(mbf_names(blocks), layers, strict=True)
            for key, value in layer.state_dict().items()
        }
    elif kind == "vit":
        module = FaceVit(width=32, depth=3)
        saved = {"mask_token": torch.zeros(1, 1, 32), **module.state_dict()}
    else:
        module = IResNet()
        saved = {"state_dict_backbone": module.state_dict(prefix="module."), "epoch": 3}
    torch.save(saved, tmp_path / "backbone.pt")
    Network.load(tmp_path / "backbone.pt").save(tmp_path / "ours.ckpt")
    images = torch.randn(1, 3, 112, 112)
    assert Network.load(tmp_path / "ours.ckpt").module(images).equal(module.eval()(images))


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
