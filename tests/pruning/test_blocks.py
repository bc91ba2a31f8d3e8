from facekit.core.card import ModelCard
from facekit.export.to_onnx import check_against_torch, to_onnx
from facekit.models.backbones.face_vit import FaceVit
from facekit.models.backbones.iresnet import IResNet
from facekit.network import Network
from facekit.pruning.allocation.damage import measured_damage
from facekit.pruning.graph.blocks import removable_blocks, without_block
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.repair.refit import refit


def names(model, probe):
    return [layer.name for layer in trace_layers(model, probe.example)]


def blocks_of(model, probe):
    return {block.name: block for block in removable_blocks(model, trace_layers(model, probe.example), probe)}


def test_only_blocks_with_an_identity_shortcut_are_offered(lifelike, probe_for):
    model = lifelike(IResNet((16, 16), 8))
    assert list(blocks_of(model, probe_for(model, batches=1, size=2))) == [f"layer{x}.1" for x in (1, 2, 3, 4)]


def test_a_branch_leaves_its_mean_behind(small, probe):
    (block,) = blocks_of(small, probe).values()
    child, images = without_block(small, block, probe), probe.batches[0][0]
    assert block.layers == ("expand.0", "depthwise.0", "project.0")
    small.project.register_forward_hook(lambda _, __, output: output.mean((0, 2, 3), keepdim=True))
    assert child(images).allclose(small(images), atol=1e-5)


def test_a_block_of_bare_layers_can_go_and_the_rest_be_refitted(lifelike, probe_for):
    model = lifelike(IResNet((16, 16), 8))
    probe = probe_for(model, batches=4)
    block = blocks_of(model, probe)["layer1.1"]
    child = without_block(model, block, probe)
    # Its layers' names now belong to stand-ins.
    assert names(without_block(child, block, probe), probe) == names(child, probe)
    before = measured_damage(child, model, probe)
    refit(child, model, trace_layers(model, probe.example), {}, probe)
    assert measured_damage(child, model, probe) < before


def test_a_transformer_loses_attention_and_mlp_separately(probe_for, reloaded):
    arguments = {"input_size": [18, 18], "embedding_size": 8, "width": 16, "depth": 2}
    card = ModelCard("vit", input_size=(18, 18))
    parent = Network(FaceVit(**arguments).eval(), f"{FaceVit.__module__}.FaceVit", arguments, card)
    probe = probe_for(parent.module, 18, batches=1, size=4)
    blocks = blocks_of(parent.module, probe)
    assert list(blocks) == ["blocks.0.attn", "blocks.0.mlp", "blocks.1.attn", "blocks.1.mlp"]
    child = without_block(without_block(parent.module, blocks["blocks.0.attn"], probe), blocks["blocks.1.mlp"], probe)
    loaded = reloaded(parent.child(child, "child"), probe)
    assert list(blocks_of(loaded.module, probe)) == ["blocks.0.mlp", "blocks.1.attn"]


def test_an_imported_graph_loses_blocks_inside_blocks(edgenext, probe_for, reloaded):
    probe = probe_for(edgenext.module, 32, batches=1, size=4)
    blocks = blocks_of(edgenext.module, probe)
    conv, position, attention, whole = list(blocks.values())[1:5]
    assert [len(block.layers) for block in (conv, position, attention, whole)] == [3, 1, 2, 6]
    child = edgenext.module
    for block, softmaxes in ((conv, 2), (position, 2), (attention, 1), (whole, 1), (attention, 1)):
        before, child = names(child, probe), without_block(child, block, probe)
        assert names(child, probe) == [name for name in before if name not in block.layers]
        loaded = reloaded(edgenext.child(child, "child"), probe)
        assert [node.op_type for node in to_onnx(loaded).parse().graph.node].count("Softmax") == softmaxes
    check_against_torch(to_onnx(loaded), loaded, ["onnxruntime"])
