"""What goes whole, and how a budget counts on int8."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from facekit.models.window import margins_of
from facekit.pruning.allocation.damage import measured_damage
from facekit.pruning.budget import Budget
from facekit.pruning.criteria.reconstruction import Reconstruction
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.pruner import Pruner
from facekit.pruning.repair.recovery import Recovery

CUT = Pruner(Reconstruction(), Budget(macs=0.77), recovery=Recovery(0), multiple=4)


def macs(model, probe):
    return sum(layer.macs for layer in trace_layers(model, probe.example))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.embed = nn.Conv2d(3, 8, 4, 4), nn.Linear(8 * 4 * 4, 32)
        self.idle, self.busy = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.idle(x)
        return self.embed((x + self.busy(x)).flatten(1))


def test_a_block_that_does_next_to_nothing_goes_before_any_channel(probe_for, device):
    torch.manual_seed(0)
    model = Residual().eval()
    model.idle[0].weight.data *= 1e-3
    probe = probe_for(model)
    child = CUT.prune(model, probe, device).model
    assert [(x.name, x.filters) for x in trace_layers(child, probe.example)] == [
        ("stem", 8),
        ("busy.0", 8),
        ("embed", 32),
    ]
    kept_whole = replace(CUT, blocks=False).prune(model, probe, device).model
    assert measured_damage(child, model, probe) < measured_damage(kept_whole, model, probe) / 100


def test_a_margin_that_nothing_reads_goes_before_any_channel(probe_for, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 4 * 4, 32)).eval()
    model[3].weight.data.view(32, 8, 4, 4)[..., 0] = 0
    probe = probe_for(model)
    child = CUT.prune(model, probe, device).model
    assert margins_of(child[0]) == (0, 0, 4, 0) and measured_damage(child, model, probe) < 1e-8


@pytest.mark.parametrize(("goal", "least", "most"), [(0.7, 1, 1), (0.3, 0.44, 0.5)])
def test_a_latency_budget_cuts_only_what_int8_leaves(small, probe, device, goal, least, most):
    def stopwatch(factor):
        return lambda models: [factor * macs(model, probe) / macs(small, probe) for model in models]

    in_int8 = replace(device, latency_shares=stopwatch(0.6), uncut_share=0.6, float_layers=("embed",))
    here = replace(device, latency_shares=stopwatch(1), try_int8=lambda _: in_int8)
    pruned = replace(CUT, budget=Budget(latency=goal), multiple=2, trim=False, blocks=False).prune(small, probe, here)
    assert least <= macs(pruned.model, probe) / macs(small, probe) <= most and pruned.float_layers == ("embed",)
