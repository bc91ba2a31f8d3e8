"""Each kind of coupling, as a torch module and as an imported file."""

import copy

import pytest
import timm
import torch
from torch import nn
from torchvision.models.shufflenetv2 import InvertedResidual

from facekit.export.to_onnx import check_against_torch, export, to_onnx
from facekit.network import Network
from facekit.pruning.allocation.damage import measured_damage
from facekit.pruning.budget import Budget
from facekit.pruning.criteria.reconstruction import Reconstruction
from facekit.pruning.graph.blocks import removable_blocks, without_block
from facekit.pruning.graph.groups import find_groups
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.graph.members import groups_after
from facekit.pruning.graph.surgery import cut, match_shapes, silence
from facekit.pruning.pruner import Pruner
from facekit.pruning.repair.recovery import Recovery
from facekit.pruning.repair.refit import refit

SIDE = 32


def head(channels):
    return [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 12)]


class Branches(nn.Module):
    """A gate, a split and a concatenation, as in YOLO's blocks, with a channel of the picture among them."""

    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.inner = nn.Conv2d(3, 16, 3, 1, 1), nn.Conv2d(16, 1, 1), nn.Conv2d(8, 6, 3, 1, 1)
        self.head = nn.Sequential(*head(23))

    def forward(self, images):
        x = self.stem(images).relu()
        left, right = (x * self.gate(x).sigmoid()).chunk(2, 1)
        return self.head(torch.cat([left, images[:, :1], right, self.inner(right).relu()], 1))


class Heads(nn.Module):
    """Attention that works out a head's width from the stream's."""

    def __init__(self):
        super().__init__()
        self.stem, self.attention = nn.Conv2d(3, 16, 8, 8), nn.MultiheadAttention(16, 4, batch_first=True)
        self.embed = nn.Linear(16 * 16, 12)

    def forward(self, images):
        x = self.stem(images).flatten(2).transpose(1, 2)
        return self.embed((x + self.attention(x, x, x)[0]).flatten(1))


def shuffled():
    blocks = [InvertedResidual(8, 16, 2), InvertedResidual(16, 16, 1), InvertedResidual(16, 24, 2)]
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), *blocks, *head(24))


def vit():
    shape = {"img_size": SIDE, "patch_size": 8, "embed_dim": 24, "depth": 1, "num_heads": 4, "init_values": 0.5}
    return timm.models.VisionTransformer(num_classes=12, **shape)


def convnext():
    return timm.models.ConvNeXt(num_classes=12, depths=(1, 1, 0, 0), dims=(12, 16, 8, 8), use_grn=True)


@pytest.fixture
def built(lifelike):
    def build(make):
        model = lifelike(make())
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        return model

    return build


def groups_of(model, probe):
    return find_groups(model, trace_layers(model, probe.example), probe)


def some(groups):
    return {x: torch.randperm(x.width)[: max(1, x.width * 3 // 4)].sort().values for x in groups}


def cut_twice(parent, probe, unseen):
    """The second cut uses the groups of the first. Each refit must bring the child closer, on other pictures."""
    groups, obstacles = groups_of(parent, probe)
    widths, model = sorted(group.width for group in groups), parent
    for _ in range(2):
        kept, child = some(groups), copy.deepcopy(model)
        staying = cut(child, kept)
        naive = measured_damage(child, model, unseen)
        refit(child, model, trace_layers(model, probe.example), staying, probe)
        assert measured_damage(child, model, unseen) < naive
        model, groups = child, groups_after(groups, kept)
    return model, widths, obstacles


@pytest.fixture
def probes(probe_for):
    return lambda model: [probe_for(model, SIDE, batches=count) for count in (3, 1)]


@pytest.mark.parametrize(
    ("make", "widths"), [(vit, [4, 24, 96]), (convnext, [8, 8, 12, 16, 48, 64]), (Branches, [6, 8])]
)
def test_a_module_is_cut_and_rebuilt_from_its_state(built, probes, make, widths):
    parent = built(make)
    probe, unseen = probes(parent)
    child, found, obstacles = cut_twice(parent, probe, unseen)
    assert (found, obstacles) == (widths, {})
    match_shapes(fresh := make().eval(), child.state_dict())
    fresh.load_state_dict(child.state_dict())
    assert fresh(probe.example).equal(child(probe.example))


@pytest.mark.parametrize(
    ("make", "opset", "widths"),
    [
        # Before opset 17, LayerNorm is spelled with means.
        (vit, 14, [4, 24, 96]),
        (Branches, 11, [6, 8, 8]),
        (Heads, 17, [4, 16]),
        (shuffled, 17, [4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12]),
        (None, 17, [2, 2, 6, 7, 8, 8, 8, 8, 32, 64, 64, 80]),
    ],
)
def test_a_file_is_cut_saved_and_exported(built, imported, edgenext, probes, reloaded, make, opset, widths):
    parent = imported(built(make), SIDE, opset) if make else edgenext
    probe, unseen = probes(parent.module)
    child, found, obstacles = cut_twice(parent.module, probe, unseen)
    assert (found, obstacles) == (widths, {})
    # `export` itself compares both runtimes with torch, at batch 1 and 5.
    export(reloaded(parent.child(child, "child"), probe))


@pytest.mark.parametrize("make", [Branches, Heads, shuffled, vit])
def test_a_cut_gives_what_silencing_gives(built, imported, probe_for, make):
    parent = imported(built(make), SIDE).module
    probe = probe_for(parent, SIDE, batches=1, size=3)
    groups = [group for group in groups_of(parent, probe)[0] if not group.constants]
    kept, child = some(groups), copy.deepcopy(parent)
    cut(child, kept)
    silence(parent, kept)
    assert child(probe.batches[0][0]).allclose(parent(probe.batches[0][0]), atol=1e-4)


def test_a_cut_that_would_run_but_move_the_heads_is_not_offered(built, probe_for):
    class FourHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.embed = nn.Conv2d(3, 48, 8, 8), nn.Linear(48, 12)

        def forward(self, images):
            x = self.project(images).reshape(len(images), 4, -1, 16)
            return self.embed(((x @ x.mT).softmax(-1) @ x).mean(-1).flatten(1))

    model = built(FourHeads)
    groups, obstacles = groups_of(model, probe_for(model, SIDE, batches=1))
    assert not groups and obstacles == {"project": "a width written into the model's code"}


def test_the_first_operator_in_the_way_is_named(built, probe_for):
    model = built(Heads)
    assert groups_of(model, probe_for(model, SIDE, batches=1)) == ([], {"stem": "Multi_head_attention_forward"})


def test_cuts_and_blocks_take_turns_and_leave_the_picture_s_size_free(edgenext, probe_for, reloaded):
    model = copy.deepcopy(edgenext.module)
    probe = probe_for(model, SIDE, batches=1, size=4)
    for block in removable_blocks(model, trace_layers(model, probe.example), probe)[1:4:2]:
        model = without_block(model, block, probe)
        groups, obstacles = groups_of(model, probe)
        # Only attention that is down to one head is held: the constant that a block left is cut with its stream.
        assert set(obstacles.values()) <= {"MatMul"}
        cut(model, some(groups))
    assert reloaded(edgenext.child(model, "child"), probe).module(torch.rand(3, 3, SIDE, 2 * SIDE)).shape == (3, 12)


def test_an_exported_cut_can_be_cut_again(edgenext, probe_for):
    network = copy.deepcopy(edgenext)
    probe = probe_for(network.module, SIDE, batches=1, size=2)
    for _ in range(2):
        cut(network.module, some(groups_of(network.module, probe)[0]))
        check_against_torch(file := to_onnx(network), network, ["onnxruntime"])
        network = Network.from_onnx(file)
    assert trace_layers(network.module, probe.example)[0].filters == 4


def test_a_budget_takes_heads_one_at_a_time(built, probe_for, device):
    model = built(vit)
    pruner = Pruner(Reconstruction(), Budget(macs=0.4, spread="uniform"), recovery=Recovery(0), steps=1, multiple=8)
    assert 1 <= pruner.prune(model, probe_for(model, SIDE, batches=1), device).model.blocks[0].attn.num_heads < 4
