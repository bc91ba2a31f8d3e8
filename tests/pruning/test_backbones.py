"""Every shipped backbone: cut, saved, loaded, exported, imported and cut again."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from facekit.export.to_onnx import export
from facekit.jobs.configuration import compose
from facekit.jobs.settings import network_of
from facekit.network import Network
from facekit.pruning.budget import Budget
from facekit.pruning.criteria.magnitude import Magnitude
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.graph.trimming import trim_steps, trimmed
from facekit.pruning.pruner import Pruner
from facekit.pruning.repair.recovery import Recovery
from facekit.runtime.onnx_shapes import count_macs

TIMM = ["backbone=timm", "backbone.pretrained=false"]
BACKBONES = {
    "mobilefacenet": [],
    "iresnet": ["backbone=iresnet"],
    "resnet18": TIMM,
    "efficientnet": [*TIMM, "backbone.name=test_efficientnet"],
    "vit": [*TIMM, "backbone.name=test_vit"],
}


def without_top(module, probe):
    layers = trace_layers(module, probe.example)
    steps = trim_steps(module, layers, probe.example)
    return trimmed(module, layers, probe.example, steps[0]) if steps else None


def macs(model, probe):
    return sum(layer.macs for layer in trace_layers(model, probe.example))


@pytest.fixture(params=BACKBONES)
def network(request, lifelike):
    built = network_of(
        compose("train", ["data.root=.", "backbone.input_size=[64,64]", *BACKBONES[request.param]]),
        request.param,
    )
    lifelike(built.module)
    return built


def pruned(network, probe, device, share):
    pruner = Pruner(Magnitude(), Budget(macs=share, spread="uniform"), recovery=Recovery(0), steps=1, multiple=4)
    return pruner.prune(network.module, probe, device)


@pytest.mark.parametrize("removed", [0.25, 0.5, 0.9])
def test_any_share_runs_or_is_named(network, probe_for, device, removed):
    probe = probe_for(network.module, 64, batches=1, size=8)
    child = pruned(network, probe, device, 1 - removed).model
    assert macs(child, probe) <= (1 - removed) * macs(network.module, probe)
    assert min(parameter.numel() for parameter in child.parameters()) > 0
    output = child(probe.example)
    assert output.shape == network.module(probe.example).shape and output.isfinite().all()


def test_the_round_trip(network, probe_for, device, tmp_path):
    probe = probe_for(network.module, 64, batches=1, size=8)
    module = pruned(network, probe, device, 0.85).model
    smaller = without_top(module, probe)
    assert (smaller is None) == (network.card.name in ("vit", "resnet18", "efficientnet"))
    child = network.child(smaller or module, "child")
    child.save(tmp_path / "child.ckpt")
    loaded = Network.load(tmp_path / "child.ckpt")
    assert loaded.module(probe.example).allclose(child.module(probe.example), atol=1e-5)

    # `export` itself compares both runtimes with torch, at batch 1 and 5.
    exported = export(loaded)
    assert b"site-packages" not in exported.content and len(exported.content) < 4.2 * sum(
        map(torch.numel, network.module.parameters())
    )
    imported = Network.from_onnx(exported)
    assert imported.module(probe.example).allclose(child.module(probe.example), atol=1e-4)
    again = replace(imported, module=pruned(imported, probe, device, 0.92).model)
    assert count_macs(export(again).parse(), (1, 3, 64, 64)) < 0.95 * count_macs(exported.parse(), (1, 3, 64, 64))


def test_a_cut_import_loads_in_a_new_process_and_trains(recogniser, probe_for, device, tmp_path):
    parent = Network.load(recogniser)
    probe = probe_for(parent.module, 112, batches=1, size=4)
    module = pruned(parent, probe, device, 0.5).model
    child = parent.child(without_top(module, probe), "child")
    child.save(tmp_path / "child.ckpt")
    torch.save((probe.example, child.module(probe.example)), tmp_path / "expected.pt")
    program = """
import torch
from facekit.network import Network
module, (images, expected) = Network.load("child.ckpt").module, torch.load("expected.pt")
assert module(images).allclose(expected, atol=1e-4)
module.train()(images).sum().backward()
assert all(parameter.grad is not None for parameter in module.parameters())
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert export(child).card.licence == "tests only"
