"""Cheaper operators in place of GELU, PReLU and LayerNorm."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

from facekit.export.to_onnx import export
from facekit.network import Network
from facekit.pruning.allocation.damage import measured_damage
from facekit.pruning.budget import Budget
from facekit.pruning.criteria.reconstruction import Reconstruction
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.graph.swaps import possible_swaps, swapped, swaps_made
from facekit.pruning.pruner import Pruner
from facekit.pruning.repair.recovery import Recovery


def operators(model):
    return Counter(node["op"] for node in model.nodes)


def swaps_of(model, probe):
    return possible_swaps(model, trace_layers(model, probe.example))


@pytest.fixture
def nearly_leaky(imported):
    """The first PReLU feeds a depthwise layer, and the second a dense one."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 2, 2), nn.PReLU(16), nn.Conv2d(16, 16, 3, groups=16), nn.PReLU(16), nn.Conv2d(16, 8, 1)]
    for prelu in layers[1::2]:
        prelu.weight.data.uniform_(0.2, 0.3)
    return imported(nn.Sequential(*layers, nn.PReLU(8), nn.Flatten(), nn.Linear(8 * 6 * 6, 32)), 16)


def test_slopes_that_are_all_alike_are_swapped_exactly(nearly_leaky, probe_for):
    model, probe = nearly_leaky.module, probe_for(nearly_leaky.module)
    for prelu in model.children():
        if isinstance(prelu, nn.PReLU):
            prelu.weight.data.fill_(0.4)
    child = swapped(model, swaps_of(model, probe), probe.pieces)
    assert [operators(child)[op] for op in ("LeakyRelu", "PRelu")] == [2, 1]
    assert measured_damage(child, model, probe) < 1e-9


@pytest.mark.parametrize(("op", "cheaper"), [("Gelu", "Relu"), ("LayerNormalization", "Identity")])
def test_each_swap_is_corrected_and_survives_a_checkpoint_and_a_file(edgenext, probe_for, reloaded, op, cheaper):
    model, probe = edgenext.module, probe_for(edgenext.module, 32, batches=2)
    swaps = [swap for swap in swaps_of(model, probe) if swap.op == op]
    # The stem's LayerNorm feeds a residual stream, so only the layer before it can take its correction.
    assert len(swaps) >= 4 and sum(swap.host == swap.after for swap in swaps) == (op != "Gelu")
    for swap in swaps[:4]:
        child = swapped(model, [swap], probe.pieces)
        uncorrected = swapped(model, [swap], probe.pieces)
        uncorrected.load_state_dict(model.state_dict(), strict=False)
        assert measured_damage(child, model, probe) < measured_damage(uncorrected, model, probe)
    child = swapped(model, swaps, probe.pieces)
    assert operators(child)[cheaper] - operators(model)[cheaper] == len(swaps)
    assert swaps_made(model, child) == {op: len(swaps)}
    again = Network.from_onnx(export(reloaded(edgenext.child(child, "child"), probe)))
    assert again.module(probe.example).allclose(child(probe.example), atol=1e-4)


@pytest.mark.parametrize(("prelu_cost", "allowed", "left"), [(0.2, True, 1), (0.2, False, 3), (0, True, 3)])
def test_an_operator_is_swapped_only_where_it_is_measured_to_cost(
    nearly_leaky, probe_for, device, prelu_cost, allowed, left
):
    model, probe = nearly_leaky.module, probe_for(nearly_leaky.module)

    def macs(model):
        return sum(layer.macs for layer in trace_layers(model, probe.example))

    def stopwatch(models):
        return [macs(x) / macs(model) * (1 - prelu_cost * operators(x)["LeakyRelu"]) for x in models]

    times = {layer.name: float(layer.macs) for layer in trace_layers(model, probe.example)}
    profile = replace(device.profile, layers=times)
    here = replace(device, read_profile=lambda: profile, latency_shares=stopwatch)
    pruner = Pruner(Reconstruction(), Budget(latency=0.62), recovery=Recovery(0), multiple=2, operators=allowed)
    child = pruner.prune(model, probe, here).model
    assert operators(child)["PRelu"] == left and stopwatch([child])[0] <= 0.62
