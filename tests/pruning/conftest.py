import io
import itertools
import warnings
from dataclasses import replace

import onnx
import pytest
import timm
import torch
from torch import nn

from facekit.core.card import ModelCard
from facekit.evaluation.profile import Profile
from facekit.network import Network
from facekit.pruning.device import Device
from facekit.pruning.graph.groups import find_groups
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.subject import Subject
from facekit.runtime.model_file import ModelFile
from facekit.tasks.recognition.probe import recognition_probe


class Small(nn.Module):
    """Every kind of coupling: BatchNorm, PReLU, depthwise, a residual sum, and flatten into linear."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.PReLU(16))
        self.expand = nn.Sequential(nn.Conv2d(16, 32, 1), nn.BatchNorm2d(32), nn.ReLU(inplace=True))
        self.depthwise = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.PReLU(32))
        self.project = nn.Sequential(nn.Conv2d(32, 16, 1, bias=False), nn.BatchNorm2d(16))
        self.down = nn.Sequential(nn.Conv2d(16, 24, 3, 2, 1), nn.BatchNorm2d(24), nn.PReLU(24))
        self.embed = nn.Linear(24 * 4 * 4, 12)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.project(self.depthwise(self.expand(x)))
        return self.embed(self.down(x).flatten(1))


@pytest.fixture
def lifelike():
    def shift_batch_norms(model):
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d | nn.BatchNorm1d):
                norm.bias.data.normal_(0, 0.3)
                norm.running_mean.normal_(0, 0.1)
                norm.weight.data.uniform_(0.5, 1.5)
        return model.eval()

    torch.manual_seed(0)
    return shift_batch_norms


@pytest.fixture
def small(lifelike):
    return lifelike(Small())


@pytest.fixture
def probe_for():
    def make(model, side=16, batches=4, size=32, **changes):
        def images():
            return nn.functional.interpolate(torch.randn(size, 3, 4, 4), (side, side), mode="bilinear")

        network = Network(model, "", {}, ModelCard("test", input_size=(side, side)))
        probe = recognition_probe(
            network, [(images(), None) for _ in range(batches)], lambda: (images() for _ in itertools.count())
        )
        return replace(probe, **changes)

    return make


@pytest.fixture
def probe(small, probe_for):
    return probe_for(small)


@pytest.fixture
def subject(small, probe):
    layers = trace_layers(small, probe.example)
    targets = frozenset(layer.name for layer in layers if not layer.depthwise)
    return Subject(small, probe, layers, find_groups(small, layers, probe)[0], targets)


@pytest.fixture
def device():
    times = {
        "stem_0": 2.0,
        "expand_0": 0.05,
        "depthwise_0": 0.05,
        "project_0": 1.0,
        "down_0": 6.0,
        "embed": 0.4,
    }
    return Device(lambda: Profile("small", "another machine", times, 0.5))


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(network, probe):
        network.save(tmp_path / "saved.ckpt")
        loaded = Network.load(tmp_path / "saved.ckpt")
        assert loaded.module(probe.example).allclose(network.module(probe.example), atol=1e-5)
        return loaded

    return save_and_load


@pytest.fixture(scope="session")
def imported():
    """A module as a user's file, from the TorchScript exporter: it wrote most of the files that are published."""

    def through_onnx(module, side, opset=17):
        file = io.BytesIO()
        settings = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": opset, "dynamo": False}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module.eval(), (torch.zeros(2, 3, side, side),), file, **settings)
        card = ModelCard("imported", input_size=(side, side))
        return Network.from_onnx(ModelFile.in_memory(onnx.load_from_string(file.getvalue()), card))

    return through_onnx


@pytest.fixture(scope="session")
def edgenext(imported):
    """EdgeFace's architecture: LayerNorm, layer scales, uneven splits, attention and a positional encoding."""
    torch.manual_seed(0)
    shape = {"dims": (8, 16, 20, 8), "depths": (1, 2, 1, 0), "global_block_counts": (0, 1, 1, 0), "heads": (2,) * 4}
    model = timm.models.EdgeNeXt(num_classes=12, ls_init_value=0.5, **shape)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return imported(model, 32)
