import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

from facekit.core.card import ModelCard
from facekit.evaluation.profile import Profile
from facekit.network import Network
from facekit.pruning.device import Device
from facekit.pruning.graph.groups import find_groups
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.subject import Subject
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
