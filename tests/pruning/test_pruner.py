import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from facekit import FacekitError
from facekit.evaluation.profile import Profile
from facekit.jobs import settings
from facekit.jobs.configuration import compose
from facekit.pruning.allocation.damage import measured_damage
from facekit.pruning.budget import Budget, Meter
from facekit.pruning.criteria.gradient_count import GradientCount
from facekit.pruning.criteria.magnitude import Magnitude
from facekit.pruning.criteria.random import Random
from facekit.pruning.criteria.reconstruction import Reconstruction
from facekit.pruning.graph.layers import LayerSelector, trace_layers
from facekit.pruning.masks.base import Masking
from facekit.pruning.masks.dynamic_mask import DynamicMask
from facekit.pruning.pruner import Pruner
from facekit.pruning.repair.recovery import Recovery

METHODS = ["reconstruction", "feature_svd", "gradient_count", "latency_sensitivity", "magnitude", "random"]
PLAIN = Pruner(Reconstruction(), Budget(macs=0.4), recovery=Recovery(0), multiple=4, trim=False, blocks=False)


def share(child, parent, probe, kind="macs", device=None):
    return Meter(kind, trace_layers(parent, probe.example), device).share(trace_layers(child, probe.example))


def configured(*overrides):
    return settings.pruner_of(compose("prune", ["recover.minutes=0", "cut.multiple=2", *overrides]))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["macs", "params", "latency"])
def test_every_method_meets_every_budget(small, probe, device, method, kind):
    before = copy.deepcopy(small.state_dict())
    child = configured(f"pruning={method}", f"budget.{kind}=0.5").prune(small, probe, device).model
    assert 0.4 < share(child, small, probe, kind, device) <= 0.5
    assert child(probe.example).shape == (2, 12)
    assert all(value.equal(before[key]) for key, value in small.state_dict().items())


@pytest.mark.parametrize("method", METHODS)
def test_every_method_cuts_by_its_own_rule_with_the_shipped_settings(probe_for, device, method):
    """Half of the first layer's filters are tiny and never get past their ReLU."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 12, 7), nn.Flatten()).eval()
    model[0].weight.data[::2] *= 1e-4
    model[0].bias.data[::2] = -1
    probe, device = probe_for(model), replace(device, read_profile=lambda: Profile("", "", {"0": 1.0, "2": 1.0}, 0.0))
    pruner = settings.pruner_of(compose("prune", [f"pruning={method}", "recover.minutes=0"]))
    child = pruner.prune(model, probe, device).model
    assert len(child[0].weight) in (16, 32, 48)
    if method not in ("random", "gradient_count"):
        assert measured_damage(child, model, probe) < 1e-3
    if method == "gradient_count":
        assert (child[0].bias == -1).sum() < 16


def test_a_rate_is_rounded_up_to_the_multiple_and_only_targets_shrink(small, probe, device):
    pruner = replace(PLAIN, criterion=Magnitude(0.45), budget=Budget(), layers=LayerSelector(names=["expand*"]))
    for multiple, width in ((1, 18), (8, 24)):
        child = replace(pruner, multiple=multiple).prune(small, probe, device).model
        assert [len(layer.weight) for layer in (child.stem[0], child.expand[0], child.down[0])] == [
            16,
            width,
            24,
        ]


def test_a_measured_latency_decides_where_the_estimate_would_not(small, probe, device):
    def with_overhead(model):
        return 0.4 + 0.6 * share(model, small, probe)

    child = (
        replace(PLAIN, budget=Budget(latency=0.6), multiple=2)
        .prune(small, probe, replace(device, latency_shares=lambda models: list(map(with_overhead, models))))
        .model
    )
    assert 0.55 < with_overhead(child) <= 0.6


def test_an_unreachable_budget_is_named(small, probe, device):
    with pytest.raises(FacekitError, match=r"budget.macs=0.01 is out of reach"):
        replace(PLAIN, budget=Budget(macs=0.01)).prune(small, probe, device)


def test_max_loss_finds_smaller_models_for_larger_losses(small, probe, device):
    shares = []
    for loss in (0.003, 0.03):
        child = replace(PLAIN, budget=Budget(max_loss=loss)).prune(small, probe, device).model
        assert probe.evaluate(child) >= 1 - loss
        shares.append(share(child, small, probe))
    assert shares[1] < shares[0] < 1


def test_each_part_of_the_recipe_lowers_the_error(small, probe, probe_for, device):
    unseen = probe_for(small)
    recipes = [
        replace(PLAIN, criterion=Random(), refit=False),
        replace(PLAIN, criterion=Random()),
        PLAIN,
        replace(PLAIN, recovery=Recovery(steps=150)),
    ]
    errors = [measured_damage(recipe.prune(small, probe, device).model, small, unseen) for recipe in recipes]
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] / 10


def test_masks_and_cuts_combine(small, probe, device):
    child = (
        replace(PLAIN, masking=Masking(DynamicMask(r_set=0.4)), recovery=Recovery(steps=12))
        .prune(small, probe, device)
        .model
    )
    assert share(child, small, probe) <= 0.4 and (child.down[0].weight == 0).float().mean() >= 0.4


def test_a_cut_that_removes_nothing_is_refused(small, probe, device):
    with pytest.raises(FacekitError, match="removes no channel"):
        Pruner(Magnitude(0.1), recovery=Recovery(0)).prune(small, probe, device)


def test_resize_scores_trained_weights_at_every_cut_and_ends_with_fresh_ones(small, probe, device):
    def inherited(model):
        return bool(torch.isin(model.stem[0].weight, small.stem[0].weight).all())

    class Watched(GradientCount):
        def scores(self, subject, groups):
            seen.append(inherited(subject.model))
            return super().scores(subject, groups)

    seen = []
    pruner = replace(PLAIN, criterion=Watched(action="resize"), budget=Budget(macs=0.3, spread="uniform"), multiple=1)
    child = replace(pruner, steps=3).prune(small, probe, device).model
    assert seen == [True] * 3 and not torch.isin(child.stem[0].weight, small.stem[0].weight).any()
    assert child.stem[2].weight.eq(0.25).all() and len(child.stem[0].weight) < 16


@pytest.mark.parametrize("masking", [None, Masking(DynamicMask())])
def test_a_recovery_that_does_harm_is_dropped(small, probe, device, masking):
    gentle = replace(PLAIN, criterion=None, budget=Budget(), masking=masking)
    untrained, harmed = (
        replace(gentle, recovery=Recovery(steps=steps, lr=30)).prune(small, probe, device).model for steps in (0, 8)
    )
    assert all(value.equal(harmed.state_dict()[key]) for key, value in untrained.state_dict().items())


def test_recovery_that_diverges_says_so(small, probe, device):
    broken = replace(probe, stream=lambda: iter([torch.full_like(probe.example, torch.nan)]))
    with pytest.raises(FacekitError, match="diverged"):
        replace(PLAIN, recovery=Recovery(steps=3)).prune(small, broken, device)
