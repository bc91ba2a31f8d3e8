import copy

import numpy as np
import pytest
import torch
from torch import nn

from facekit.models.window import Margins
from facekit.pruning.allocation.damage import damage_curves, measure_moments, measured_damage
from facekit.pruning.graph.groups import find_groups
from facekit.pruning.graph.layers import is_masked, trace_layers
from facekit.pruning.graph.surgery import cut, silence
from facekit.pruning.graph.trimming import trim_steps, trimmed
from facekit.pruning.repair.patches import by_group, input_rows, output_rows, weight_matrix
from facekit.pruning.repair.refit import refit


def halves(groups):
    return {group: torch.randperm(group.width)[: group.width // 2].sort().values for group in groups}


def test_groups_follow_every_coupling(subject):
    members = [
        [[member.layer for member in role] for role in (group.producers, group.consumers)] for group in subject.groups
    ]
    assert members == [
        [["stem.0", "project.0"], ["expand.0", "down.0"]],
        [["expand.0"], ["project.0"]],
        [["down.0"], ["embed"]],
    ]


def test_masked_and_removed_channels_agree(subject):
    kept = halves(subject.groups)
    removed, masked, silenced = (copy.deepcopy(subject.model) for _ in range(3))
    cut(removed, kept)
    silence(silenced, kept)
    for group, blocks in zip(
        subject.groups, ([masked.stem, masked.project], [masked.depthwise], [masked.down]), strict=True
    ):
        mask = torch.zeros(group.width).index_fill(0, kept[group], 1).view(-1, 1, 1)
        for block in blocks:
            block.register_forward_hook(lambda _, __, output, mask=mask: output * mask)
    images = subject.probe.example
    assert removed.depthwise[0].weight.shape == (16, 1, 3, 3)
    for model in (masked, silenced):
        assert (removed(images) - model(images)).abs().max() < 1e-4


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.mixed = nn.Conv2d(3, 8, 3), nn.Conv2d(3, 6, 3), nn.Conv2d(14, 8, 1)
        self.before, self.grouped, self.last = (
            nn.Conv2d(8, 8, 1),
            nn.Conv2d(8, 8, 1, groups=2),
            nn.Conv2d(8, 4, 14),
        )

    def forward(self, x):
        x = self.mixed(torch.cat([self.left(x), self.right(x)], 1).relu()).softmax(1)
        return self.last(self.grouped(self.before(x)))


def test_what_cannot_be_cut_is_named_and_the_rest_is_cut(lifelike, probe_for):
    model = lifelike(Awkward()).requires_grad_(False)
    probe = probe_for(model)
    groups, obstacles = find_groups(model, trace_layers(model, probe.example), probe)
    assert obstacles == {
        "mixed": "Softmax",
        "before": "the grouped convolution grouped",
        "grouped": "the grouped convolution grouped",
    }
    cut(model, halves(groups))
    assert model.mixed.in_channels == 7 and model(probe.example).shape == (2, 4, 1, 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 1},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (3, 2), "dilation": 2, "groups": 2},
        {"kernel_size": 3, "padding": "same"},
    ],
)
def test_patches_reproduce_a_convolution(settings):
    layer, x = nn.Conv2d(4, 6, bias=False, **settings), torch.randn(2, 4, 9, 8)
    expected = output_rows(layer, layer(x))
    patches = input_rows(layer, x, torch.arange(len(expected)), layer(x).shape)
    assert (patches @ weight_matrix(layer, layer.weight).mT).allclose(by_group(layer, expected), atol=1e-5)


def test_refit_undoes_much_of_a_cut_on_other_images(subject, probe_for):
    child = copy.deepcopy(subject.model)
    staying, unseen = cut(child, halves(subject.groups)), probe_for(subject.model)
    before = measured_damage(child, subject.model, unseen)
    refit(child, subject.model, subject.layers, staying, subject.probe)
    assert measured_damage(child, subject.model, unseen) < before / 4


def test_damage_curves_predict_the_damage_after_refit(subject):
    hidden = subject.groups[1]
    curve = damage_curves(subject.model, subject.probe, subject.moments, {hidden: torch.arange(32)})[hidden]
    child = copy.deepcopy(subject.model)
    refit(child, subject.model, subject.layers[:4], cut(child, {hidden: torch.arange(12)}), subject.probe)
    assert curve[32] == 0 and 0.5 < curve[12] / measured_damage(child, subject.model, subject.probe) < 2


def test_losing_nearly_all_that_an_embedding_is_made_of_does_not_look_harmless(probe_for):
    torch.manual_seed(0)
    # To first order, dropping every input of a last layer with no bias only shortens the embedding.
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 64, False), nn.Tanh(), nn.Linear(64, 32, False)).eval()
    probe = probe_for(model, 4, batches=8)
    groups = find_groups(model, trace_layers(model, probe.example), probe)[0]
    moments = measure_moments(model, groups, probe)
    (curve,) = damage_curves(model, probe, moments, {groups[0]: torch.arange(64)}).values()
    assert (curve.diff() <= 0).all() and curve[2] > 0.8


def test_zeros_from_rounding_to_eight_bits_are_no_mask():
    torch.manual_seed(0)
    layer = nn.Linear(96, 24)
    weights = torch.randn(24, 96)
    layer.weight.data = (weights * 4).round() / 4
    assert (layer.weight == 0).float().mean() > 0.08 and not is_masked(layer)
    layer.weight.data = weights * (weights.abs() > 0.125)
    assert is_masked(layer)
    layer.weight.data = (weights * 40).round() * (weights.abs() > 0.25)
    assert is_masked(layer)


@pytest.mark.parametrize(
    ("margins", "ignored"),
    [
        (Margins(top=4), np.s_[..., :4, :]),
        (Margins(bottom=4), np.s_[..., 12:, :]),
        (Margins(left=4), np.s_[..., :4]),
        (Margins(right=4), np.s_[..., 12:]),
    ],
)
def test_a_trimmed_model_ignores_that_margin(subject, margins, ignored):
    images = subject.probe.example
    assert trim_steps(subject.model, subject.layers, images) == [(4, 0, 0, 0), (0, 2, 0, 0), (0, 0, 4, 0), (0, 0, 0, 2)]
    smaller, changed = trimmed(subject.model, subject.layers, images, margins), images.clone()
    changed[ignored] = 9
    assert smaller(changed).equal(smaller(images)) and not subject.model(changed).equal(subject.model(images))
    assert sum(x.macs for x in trace_layers(smaller, images)) == 0.75 * sum(x.macs for x in subject.layers)
