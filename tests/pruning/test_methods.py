"""Each method's steps and settings."""

import copy
from dataclasses import replace

import onnx.parser
import pytest
import torch
from torch import nn

from facekit import FacekitError
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.models.onnx_graph.reader import read_graph
from facekit.pruning.criteria.base import best
from facekit.pruning.criteria.feature_svd import FeatureSvd, singular_value_sums
from facekit.pruning.criteria.gradient_count import GradientCount
from facekit.pruning.criteria.latency_sensitivity import LatencySensitivity
from facekit.pruning.criteria.reconstruction import elimination_order
from facekit.pruning.cutting import choose_channels, cut_copy
from facekit.pruning.graph.features import activated_outputs
from facekit.pruning.graph.layers import LayerSelector
from facekit.pruning.graph.surgery import silence
from facekit.pruning.masks.base import Masking
from facekit.pruning.masks.dynamic_mask import DynamicMask
from facekit.pruning.shapes import Parts


def test_ties_keep_the_lower_index():
    assert best(torch.tensor([1.0, 2, 1, 1]), 2).tolist() == [0, 1]
    assert DynamicMask(0.5, 0, 0).mask(torch.ones(1, 4, 1, 1)).flatten().tolist() == [
        True,
        True,
        False,
        False,
    ]
    assert elimination_order(torch.eye(3)[None], torch.eye(3)[None]).tolist() == [2, 1, 0]


def test_mask_settings():
    weight = torch.randn(6, 8, 3, 3, generator=torch.Generator().manual_seed(0))
    assert DynamicMask(channels="input").mask(weight).equal(DynamicMask().mask(weight.transpose(0, 1)).transpose(0, 1))
    ramp = torch.arange(1.0, 9).view(1, 8, 1, 1)
    assert ramp[DynamicMask(0, 0, 0.5, boundaries=[4.5]).mask(ramp)].tolist() == [3, 4, 7, 8]


def test_masks_spare_stem_depthwise_and_embedding_unless_named(small, probe):
    assert Masking(DynamicMask()).targets(small, probe.example) == ["expand.0", "project.0", "down.0"]
    named = Masking(DynamicMask(r_set=0.4), LayerSelector(names=["depthwise*", "embed"]))
    assert named.apply(small, named.targets(small, probe.example)) >= 0.4
    assert (small.embed.weight == 0).any() and (small.down[0].weight != 0).all()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"indices": [0, -2]}, "stem down"),
        ({"indices": [0], "names": ["p*"]}, "stem project"),
        ({"min_flops": 2 * 64 * 16 * 32}, "expand project down"),
        ({"min_params": 3000}, "down embed"),
        ({"min_flops_share": 0.3}, "down"),
        ({"min_params_share": 0.4}, "embed"),
        ({"names": ["*.0"], "min_params": 3000}, "down"),
        ({"names": ["stem*"], "min_params": 4000, "match": "any"}, "stem embed"),
        ({"min_params": 3000, "exclude": ["embed"]}, "down"),
    ],
)
def test_every_way_of_selecting_layers(subject, settings, expected):
    chosen = LayerSelector(**settings).select(subject.layers, subject.layers)
    assert [layer.name.split(".")[0] for layer in chosen] == expected.split()


def test_a_name_that_matches_nothing_is_an_error(subject):
    with pytest.raises(FacekitError, match="no layer is named 'conv9'"):
        LayerSelector(names=["conv9"]).select(subject.layers, subject.layers)


def test_feature_svd_reads_activated_maps_of_the_model_as_pruned_so_far(subject):
    stream, hidden, _ = subject.groups
    kept = choose_channels(FeatureSvd(), subject, lambda group, _: group.width // 2)

    def choice(model):
        maps = model.expand(model.stem(torch.cat([images for images, _ in subject.probe.batches])))
        return best(singular_value_sums(maps.mean(0)), 16)

    so_far = copy.deepcopy(subject.model)
    silence(so_far, {stream: kept[stream]})
    assert kept[hidden].equal(choice(so_far)) and not kept[hidden].equal(choice(subject.model))


def test_gradient_count_changes_nothing_and_coupled_layers_vote(subject):
    subject.model.train()
    before, stream = copy.deepcopy(subject.model.state_dict()), subject.groups[0]
    stem, project, both = (
        GradientCount().scores(replace(subject, targets=frozenset(names)), [stream])[stream] >= 0.8
        for names in (["stem.0"], ["project.0"], ["stem.0", "project.0"])
    )
    assert both.equal(stem | project) and not stem.equal(project)
    assert subject.model.training and all(x.grad is None for x in subject.model.parameters())
    assert all(value.equal(before[key]) for key, value in subject.model.state_dict().items())


@pytest.mark.parametrize("refit", [False, True])
def test_the_zero_variant_zeroes_what_it_does_not_count(subject, refit):
    subject, criterion = replace(subject, groups=subject.groups[1:]), GradientCount(variant="zero")
    kept = choose_channels(criterion, subject, lambda group, _: group.width - 4)
    child = cut_copy(criterion, subject, kept, refit, Parts())
    counted = criterion.weight_masks(subject)["down.0"][kept[subject.groups[-1]]]
    assert (child.down[0].weight != 0).equal(counted) and not counted.all()


def test_a_criterion_remembers_nothing(subject):
    used = GradientCount(variant="zero")
    used.scores(replace(subject, targets=frozenset(["down.0"]), groups=subject.groups[2:]), subject.groups[2:])
    kept = {subject.groups[1]: torch.arange(8)}
    first, second = (
        cut_copy(x, subject, kept, False, Parts()).state_dict() for x in (used, GradientCount(variant="zero"))
    )
    assert vars(used) == vars(GradientCount(variant="zero")) and all(first[key].equal(second[key]) for key in first)


SPELLINGS = {
    "silu": ("s = Sigmoid(c) a = Mul(c, s)", nn.SiLU()),
    "gelu": ("d = Div(c, root) e = Erf(d) p = Add(e, one) m = Mul(c, p) a = Mul(m, half)", nn.GELU()),
    "hardswish": ("s = HardSigmoid<alpha = 0.16666667, beta = 0.5>(c) a = Mul(c, s)", nn.Hardswish()),
    "clipped": ("p = Add(c, three) s = Clip(p, zero, six) m = Mul(c, s) a = Div(m, six)", nn.Hardswish()),
    "mish": ("s = Softplus(c) t = Tanh(s) a = Mul(c, t)", nn.Mish()),
    "relu": ("a = Relu(c)", nn.ReLU()),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("after", ["y = Conv(a, w)", "g = GlobalAveragePool(a) y = Mul(a, g)", "y = Add(a, x)"])
def test_a_map_is_read_after_an_activation_of_several_nodes(probe, name, after):
    nodes, activation = SPELLINGS[name]
    numbers = {"root": 2**0.5, "one": 1.0, "half": 0.5, "three": 3.0, "zero": 0.0, "six": 6.0}
    constants = ", ".join(f"float {key} = {{{value}}}" for key, value in numbers.items())
    graph = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 13]>
        g (float[n, 3, 16, 16] x) => (float[n, 3, 16, 16] y)
        <float[3, 3, 1, 1] w = {{1, -2, 3, 0.5, 1, -1, 2, 0, -3}}, {constants}> {{ c = Conv(x, w) {nodes} {after} }}""")
    arguments, state = read_graph(graph, (1, 3, 16, 16))
    model = OnnxGraph(**arguments)
    model.load_state_dict(state)
    layer, convolution = next(model.named_children())
    found = next(activated_outputs(model, [layer], probe))[layer]
    assert found.allclose(activation(convolution(probe.batches[0][0])), atol=1e-4)


def test_a_map_ends_before_the_next_block_s_normalisation(lifelike, probe):
    model = lifelike(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.BatchNorm2d(4), nn.ReLU()))
    assert next(activated_outputs(model, ["0"], probe))["0"].equal(model[:3](probe.batches[0][0]))


def test_latency_sensitivity_targets_slow_convolutions_and_scores_the_signed_sum(subject, device):
    targets = LatencySensitivity(share=0.1).targets(lambda usual: usual, subject.layers, device)
    assert [layer.name for layer in targets] == ["stem.0", "down.0"]
    group, filters = subject.groups[2], subject.model.down[0].weight.flatten(1)
    assert LatencySensitivity().scores(subject, [group])[group].allclose(filters.sum(1).abs())
    assert LatencySensitivity(norm="l1").scores(subject, [group])[group].allclose(filters.abs().sum(1))


def test_reconstruction_agrees_with_solving_every_candidate_anew():
    torch.manual_seed(0)
    covariance, sensitivity = (x @ x.mT for x in torch.randn(2, 2, 7, 12).double())

    def error(kept):
        missed = covariance - covariance[:, :, kept] @ covariance[:, kept][:, :, kept].inverse() @ covariance[:, kept]
        return (missed * sensitivity).sum()

    kept, order = list(range(7)), []
    while len(kept) > 1:
        order.append(min(kept, key=lambda j: error([k for k in kept if k != j])))
        kept.remove(order[-1])
    assert elimination_order(covariance, sensitivity).argsort().tolist() == order + kept


def test_a_wide_stream_with_several_readers_is_ranked_on_several_threads():
    variances, threads = torch.arange(1.0, 257).double(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        order = elimination_order(variances.diag().repeat(6, 1, 1), torch.eye(256).double().repeat(6, 1, 1))
    finally:
        torch.set_num_threads(threads)
    assert order.tolist() == list(range(256))
