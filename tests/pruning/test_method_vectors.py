"""The four methods against worked examples, through the classes that users select."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from facekit.evaluation.profile import Profile
from facekit.pruning.criteria.feature_svd import FeatureSvd, singular_value_sums
from facekit.pruning.criteria.gradient_count import GradientCount, important_weights
from facekit.pruning.criteria.latency_sensitivity import LatencySensitivity, search_rate, slow_layers
from facekit.pruning.device import Device
from facekit.pruning.masks.dynamic_mask import DynamicMask
from facekit.pruning.probe import Probe
from facekit.pruning.pruner import Pruner
from facekit.pruning.repair.recovery import Recovery


@pytest.fixture(scope="module")
def vectors():
    """Small inputs, and the outputs that plain loops give for them when they follow docs/methods."""
    return json.loads(Path(__file__).with_name("method-vectors.json").read_text())


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def removed_by(criterion, weight, images=None, loss=None, evaluate=None):
    """Prune a first layer of these weights, and read from the next layer which filters went."""
    filters, channels, *kernel = weight.shape
    model = nn.Sequential(nn.Conv2d(channels, filters, kernel, bias=False), nn.Conv2d(filters, 1, 1)).double()
    model[0].weight.data, model[1].weight.data = weight, torch.arange(filters).double().view(1, -1, 1, 1)
    images = torch.randn(2, channels, *kernel).double() if images is None else images
    probe = Probe([(images, None)], loss, evaluate, None, signal=lambda output, _: output.flatten(1))
    device = Device(lambda: Profile("", "", {"0": 1.0, "1": 0.0}, 0.0))
    pruned = Pruner(criterion, recovery=Recovery(0), multiple=1, refit=False).prune(model, probe, device)
    return sorted(set(range(filters)) - set(pruned.model[1].weight.flatten().int().tolist()))


def test_dynamic_mask(vectors):
    for case in vectors["dynamic_mask"]:
        settings = {key: case[key] for key in ("r_channel", "r_spatial", "r_set", "threshold", "merge")}
        for dtype in (torch.float32, torch.float64):
            assert (
                DynamicMask(**settings).mask(torch.tensor(case["weight"], dtype=dtype)).int().tolist() == case["mask"]
            )


def test_gradient_count(vectors):
    for case in vectors["gradient_count"]:
        gradient = tensor(case["gradient"])
        assert important_weights(gradient, case["steps"], case["gamma"]).flatten(1).sum(1).tolist() == case["counts"]
        criterion = GradientCount(case["coefficient"], case["steps"], case["gamma"])
        removed = removed_by(
            criterion,
            torch.ones_like(gradient),
            loss=lambda model, _, g=gradient: (model[0].weight * g).sum(),
        )
        assert removed == case["removed"]


def test_latency_sensitivity(vectors):
    selection, searches, removal = (vectors["latency_sensitivity"][key] for key in ("selection", "search", "removal"))
    assert slow_layers(selection["milliseconds"], selection["share"]) == selection["targets"]
    for case in searches:
        losses = list(case["losses"])
        rate = search_rate(lambda _, left=losses: left.pop(0), case["initial_rate"], case["step"], case["max_loss"])
        assert (rate, losses) == (case["rate"], [])
    accuracies = iter([1, 1, 0])
    criterion = LatencySensitivity(initial_rate=removal["rate"])
    assert removed_by(criterion, tensor(removal["weight"]), evaluate=lambda _: next(accuracies)) == removal["removed"]


def test_feature_svd(vectors):
    case = vectors["feature_svd"]
    maps = tensor(case["feature_maps_nchw"])
    assert singular_value_sums(maps.mean(0)).tolist() == pytest.approx(case["scores"], abs=1e-6)
    identity = torch.eye(maps.shape[1]).double()[..., None, None]
    assert removed_by(FeatureSvd(case["rate"]), identity, maps) == case["removed"]
    assert removed_by(FeatureSvd(threshold=2.25), identity, maps) == [
        i for i, score in enumerate(case["scores"]) if score < 2.25
    ]
