"""Other people's files in every form in which they are published."""

import os
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from facekit import FacekitError
from facekit.core.image import read_crop
from facekit.export.to_onnx import to_onnx
from facekit.network import Network
from facekit.pruning.graph.groups import find_groups
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.graph.surgery import cut
from facekit.pruning.probe import Probe
from facekit.runtime.constants import add_constant
from facekit.runtime.conventions import SIGNED, Convention
from facekit.runtime.engine import Compute, Engine
from facekit.runtime.importing import import_model
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_run import runner
from facekit.runtime.onnx_shapes import count_macs, set_nodes
from facekit.runtime.rewrites.table import REWRITES, apply_rewrites


@pytest.fixture(scope="module")
def crops(lfw):
    names = (lfw / "unpaired.txt").read_text().split()[:900:300]
    return np.stack([read_crop(lfw / "crops" / name, (112, 112)) for name in names])


@pytest.fixture
def plain(shared):
    return onnx.load(shared / "data/models/mobilefacenet_casia.onnx")


def cosine(first, second):
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (first, second))
    return (first * second).sum(1).min()


def in_front(model, *steps):
    """Put (operator, constants, attributes) between a new input and the old one."""
    image = model.graph.input[0]
    names = [*(f"front{index}" for index in range(len(steps))), image.name]
    for index, (operator, constants, attributes) in enumerate(steps):
        operands = [add_constant(model.graph, f"{names[index]}.{i}", x) for i, x in enumerate(constants)]
        node = helper.make_node(operator, [names[index], *operands], [names[index + 1]], **attributes)
        model.graph.node.insert(index, node)
    image.name = names[0]
    return image.type.tensor_type


def unused_inputs(model, *_):
    model.graph.input.insert(0, helper.make_tensor_value_info("label", TensorProto.INT64, [1]))


def second_file(model, *_):
    onnx.external_data_helper.convert_model_to_external_data(model, location="theirs.onnx.data")


def nodes_out_of_order(model, *_):
    set_nodes(model.graph, reversed(model.graph.node))


def channels_last(model, *_):
    """As a converter leaves it that wraps every convolution in transposes."""
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type == "Conv":
            name, node.output[0] = node.output[0], f"{node.output[0]}.first"
            nodes.append(helper.make_node("Transpose", node.output, [f"{name}.last"], perm=[0, 2, 3, 1]))
            nodes.append(helper.make_node("Transpose", [f"{name}.last"], [name], perm=[0, 3, 1, 2]))
    set_nodes(model.graph, nodes)
    pixels = in_front(model, ("Transpose", [], {"perm": [0, 3, 1, 2]}))
    pixels.shape.dim[1].dim_value, pixels.shape.dim[3].dim_value = 112, 3


def bytes_channels_last(model, *_):
    scaling = [("Div", [np.float32(127.5)], {}), ("Sub", [np.float32(1)], {})]
    pixels = in_front(model, ("Cast", [], {"to": 1}), *scaling, ("Transpose", [], {"perm": [0, 3, 1, 2]}))
    pixels.elem_type, pixels.shape.dim[1].dim_value, pixels.shape.dim[3].dim_value = TensorProto.UINT8, 112, 3


def half(model, *_):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16


def half_with_float_ends(model, *_):
    half(model)
    in_front(model, ("Cast", [], {"to": TensorProto.FLOAT16})).elem_type = TensorProto.FLOAT
    model.graph.node.append(helper.make_node("Cast", [model.graph.output[0].name], ["floats"], to=TensorProto.FLOAT))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("floats", TensorProto.FLOAT, ["batch", 128]))


def eight_bit_weights(model, *_):
    model.opset_import[0].version = 13
    for tensor in [tensor for tensor in model.graph.initializer if len(tensor.dims) == 4]:
        weights, name = numpy_helper.to_array(tensor), tensor.name
        scale = np.abs(weights).max((1, 2, 3)).clip(1e-9) / 127
        levels = np.round(weights / scale[:, None, None, None]).astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(levels, f"{name}.levels"))
        inputs = [tensor.name, add_constant(model.graph, f"{name}.scale", scale)]
        model.graph.node.insert(0, helper.make_node("DequantizeLinear", inputs, [name], axis=0))


def dynamic_quantisation(model, path, _):
    quantization.quantize_dynamic(model, path, weight_type=quantization.QuantType.QUInt8)
    model.CopyFrom(onnx.load(path))


def static_quantisation(model, path, crops, **settings):
    class Faces(quantization.CalibrationDataReader):
        batches = iter([{model.graph.input[0].name: SIGNED.apply(crops)}])

        def get_next(self):
            return next(self.batches, None)

    model.opset_import[0].version = max(model.opset_import[0].version, 13)
    quantization.quantize_static(model, path, Faces(), per_channel=True, **settings)
    model.CopyFrom(onnx.load(path))


def embedding_and_norm(model, *_):
    raw = model.graph.output.pop().name
    model.graph.node.append(helper.make_node("ReduceL2", [raw], ["norm"], axes=[1]))
    model.graph.node.append(helper.make_node("Div", [raw, "norm"], ["unit"]))
    for name, width in (("norm", 1), ("unit", 128)):
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width]))


def batch_of_one(model, *_):
    shapes = ([1, 3, 112 * 112], [1, 3, 112, 112])
    in_front(model, *(("Reshape", [np.array(shape)], {}) for shape in shapes)).shape.dim[0].dim_value = 1


def sub_and_div(model, *_):
    in_front(model, ("Sub", [np.float32(127.5)], {}), ("Div", [np.float32(127.5)], {}))


def sub_and_mul_of_unit_range(model, *_):
    in_front(model, ("Sub", [np.float32(0.5)], {}), ("Mul", [np.float32(2)], {}))


def rewritten_for_speed(model, *_):
    assert apply_rewrites(model, REWRITES)


# Each with the least cosine to the plain file that its own rounding allows.
FORMS = {
    **dict.fromkeys([unused_inputs, second_file, nodes_out_of_order, channels_last, bytes_channels_last], 0.99999),
    **dict.fromkeys(
        [rewritten_for_speed, embedding_and_norm, batch_of_one, sub_and_div, sub_and_mul_of_unit_range], 0.99999
    ),
    **dict.fromkeys([half, half_with_float_ends], 0.9999),
    **{eight_bit_weights: 0.995, static_quantisation: 0.995, dynamic_quantisation: 0.97},
}
PRUNED = (
    rewritten_for_speed,
    channels_last,
    half_with_float_ends,
    eight_bit_weights,
    dynamic_quantisation,
    embedding_and_norm,
)


def halved(model):
    """The model with half of each group of channels, and how many groups there were."""
    network = Network.from_onnx(model)
    probe = Probe([(torch.rand(2, 3, *model.card.crop_size), None)], None, None, None)
    groups, _ = find_groups(network.module, trace_layers(network.module, probe.example), probe)
    cut(network.module, {group: torch.arange(group.width // 2) for group in groups})
    return to_onnx(network), len(groups)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
def test_each_form_of_a_model_gives_the_plain_file_s_embeddings(form, plain, crops, tmp_path):
    expected, path = runner(plain)(SIGNED.apply(crops))[0], tmp_path / "theirs.onnx"
    form(plain, path, crops)
    onnx.save(plain, path)
    model = import_model(path, "arcface")
    onnx.checker.check_model(model.parse())
    for runtime in ("onnxruntime", "openvino")[: 1 + (form in (channels_last, batch_of_one))]:
        (found,) = Engine(model, Compute(1, runtime, "fp32")).run(crops)
        assert cosine(found, expected) >= FORMS[form]
    assert count_macs(model.parse(), (1, 3, 112, 112)) == pytest.approx(189e6, rel=0.01)
    if form in PRUNED:
        small, groups = halved(model)
        assert groups == 20 and len(small.content) < 0.4 * len(model.content)
        assert runner(small.parse())(SIGNED.apply(crops))[0].shape == (3, 128)


def test_the_publisher_s_8_bit_sface_has_float_layers_to_prune(sface):
    model = ModelFile.open(sface)
    assert count_macs(model.parse(), (1, 3, 112, 112)) == pytest.approx(574e6, rel=0.002)
    assert sum(isinstance(layer, nn.Conv2d) for layer in Network.from_onnx(model).module.modules()) == 27


def test_a_rewritten_file_keeps_its_card_and_gets_its_layers_back(edgeface, facekit):
    plain = ModelFile.open(edgeface)
    graph = plain.parse()
    assert apply_rewrites(graph, REWRITES)
    fast = ModelFile.in_memory(graph, plain.card)
    fast.save("fast.onnx")
    assert facekit("import", "fast.onnx", "--out", "back.onnx").status == 0
    back, images = ModelFile.open("back.onnx"), torch.rand(2, 3, 112, 112)
    assert fast.fingerprint in back.card.lineage
    expected = runner(plain.parse())(images.numpy())[0]
    for model in (fast, back):
        module = Network.from_onnx(model).module
        assert sum(node["op"] == "LayerNormalization" for node in module.nodes) == 20
        assert cosine(module(images).detach().numpy(), expected) > 0.9999


def test_a_rounding_that_stands_for_a_relu_stays_one(tmp_path):
    path = tmp_path / "theirs.onnx"
    module = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 16, 16))
    export(module, path, 1, False)
    images = np.random.default_rng(0).integers(0, 255, (1, 16, 16, 3))
    model = onnx.load(path)
    expected = runner(model)(SIGNED.apply(images))[0]
    static_quantisation(model, path, images)
    assert "Relu" not in [node.op_type for node in model.graph.node]
    assert cosine(runner(import_model(path, "arcface").parse())(SIGNED.apply(images))[0], expected) > 0.999


@pytest.mark.parametrize(
    ("name", "fingerprint"), [("mobilefacenet_casia", "92bc4b27090f1ccf"), ("edgeface_xxs", "a797a3e1754a5566")]
)
def test_published_files_keep_the_fingerprints_of_version_0_1(shared, name, fingerprint):
    assert import_model(shared / f"data/models/{name}.onnx", "arcface").fingerprint.startswith(fingerprint)


@pytest.mark.parametrize("how", ["parent", "absolute", "link", "linked folder", "missing", "short"])
def test_weights_are_read_only_from_whole_files_in_the_model_s_folder(how, plain, tmp_path, facekit):
    second_file(plain)
    (folder := tmp_path / "download").mkdir()
    onnx.save(plain, folder / "theirs.onnx")
    inside, outside = folder / "theirs.onnx.data", tmp_path / "private.bin"
    os.truncate(inside, 5000) if how == "short" else inside.rename(outside)
    if how == "link":
        inside.symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    places = {"parent": "../private.bin", "absolute": str(outside), "linked folder": "up/private.bin"}
    for entry in (entry for tensor in plain.graph.initializer for entry in tensor.external_data):
        entry.value = places.get(how, entry.value) if entry.key == "location" else entry.value
    (folder / "theirs.onnx").write_bytes(plain.SerializeToString())
    refusal = facekit("import", folder / "theirs.onnx", "--preset", "arcface", "--out", "ours.onnx")
    refusal.refused("theirs.onnx", "cannot read its weights", "outside" * (how not in ("missing", "short")))
    facekit("bench", "--model", folder / "theirs.onnx").refused("other files")


def test_of_several_vectors_the_user_names_the_embedding(plain, facekit):
    model = plain.graph.output[0].name
    plain.graph.node.append(helper.make_node("Concat", [model, model], ["logits"], axis=1))
    plain.graph.output.insert(0, helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 256]))
    onnx.save(plain, "theirs.onnx")
    command = ["import", "theirs.onnx", "--mean", 127.5, "--std", 127.5, "--out", "ours.onnx"]
    facekit(*command).refused("logits", model, "--embedding")
    assert facekit(*command, "--embedding", model).status == 0
    assert [output.name for output in onnx.load("ours.onnx").graph.output] == [model]


def test_stated_numbers_go_into_the_card(plain, facekit):
    onnx.save(plain, "theirs.onnx")
    command = ["import", "theirs.onnx", "--out", "ours.onnx"]
    assert "not been checked" in facekit(*command, "--mean", 1, 2, 3, "--std", 50, "--colour", "bgr").out
    assert Convention.of(ModelFile.open("ours.onnx").card) == Convention("BGR", (1, 2, 3), 50)
    again = facekit("import", "ours.onnx", "--out", "again.onnx", "--licence", "MIT", "--json").json
    assert (again["mean"], again["colour"], again["licence"]) == ([1, 2, 3], "BGR", "MIT")
    facekit(*command).refused("--images", "--preset")
    facekit(*command, "--mean", 0.5, "--std", 0.5).refused("--mean 127.5 --std 127.5")
    facekit(*command, "--mean", 1, 2, "--std", 50).refused("three")
    facekit(*command, "--mean", 0).refused("together")
    facekit(*command, "--mean", 0, "--std", 0).refused("above 0")


class Excite(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 8), nn.Sigmoid())

    def forward(self, x):
        batch, channels = map(int, x.shape[:2])
        return x * self.gate(x.mean((2, 3), keepdim=True).view(batch, channels)).view(batch, channels, 1, 1)


class Shuffle(nn.Module):
    def forward(self, x):
        return x.view(len(x), 2, -1, 4, 4).transpose(1, 2).reshape(x.shape)


class Attend(nn.Module):
    """A class token, and torch's own attention, which puts the batch second."""

    def __init__(self):
        super().__init__()
        self.token, self.attention = nn.Parameter(torch.randn(1, 1, 8)), nn.MultiheadAttention(8, 2)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), 1, 8), x.flatten(2).transpose(1, 2)], 1).transpose(0, 1)
        return self.attention(tokens, tokens, tokens)[0][1:].permute(1, 2, 0).reshape(x.shape)


class Enlarge(nn.Module):
    def forward(self, x):
        return nn.functional.interpolate(x, (7, 7), mode="bilinear")[..., :4, 3:]


class MixFaces(nn.Module):
    def forward(self, x):
        return x + x.mean(0)


def around(*blocks):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), *blocks, nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(128, 16)).eval()


def export(module, path, batch, dynamo):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(batch, 3, 16, 16),), path, dynamo=dynamo, verbose=False)


@pytest.mark.parametrize(("batch", "dynamo"), [(1, False), (4, False), (1, True)])
def test_a_fixed_batch_with_inner_reshapes_runs_at_any_batch_and_has_torch_s_macs(batch, dynamo, tmp_path):
    module, images = around(Excite(), Shuffle(), Attend(), Enlarge()), torch.randn(5, 3, 16, 16)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        expected = module(images).detach()
    export(module, tmp_path / "theirs.onnx", batch, dynamo)
    model = import_model(tmp_path / "theirs.onnx", "arcface")
    np.testing.assert_allclose(runner(model.parse())(images.numpy())[0], expected, atol=1e-5)
    np.testing.assert_allclose(Network.from_onnx(model).module(images).detach(), expected, atol=1e-5)
    assert count_macs(model.parse(), (5, 3, 16, 16)) == counter.get_total_flops() // 2
    Engine(model, Compute(1, "openvino", "fp32")).run(np.zeros((2, 16, 16, 3), np.uint8))


def test_channels_are_pruned_through_a_squeeze_excite_of_fixed_batch(tmp_path):
    export(around(Excite()), tmp_path / "theirs.onnx", 1, False)
    small, groups = halved(import_model(tmp_path / "theirs.onnx", "arcface"))
    assert groups == 3 and runner(small.parse())(np.zeros((3, 3, 16, 16), np.float32))[0].shape == (3, 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_and_local_functions(dtype, tmp_path):
    module, images = around(Excite()), torch.randn(3, 3, 16, 16)
    with warnings.catch_warnings(action="ignore"):
        example, settings = images[:1].to(dtype), {"dynamo": False, "export_modules_as_functions": {Excite}}
        torch.onnx.export(module.to(dtype), (example,), tmp_path / "theirs.onnx", **settings)
    assert onnx.load(tmp_path / "theirs.onnx").functions
    found = runner(import_model(tmp_path / "theirs.onnx", "arcface").parse())(images.numpy())[0]
    np.testing.assert_allclose(found, module.float()(images).detach(), atol=1e-5)


def test_integer_operators_run_and_are_counted_but_not_pruned(tmp_path, facekit):
    path, images = tmp_path / "theirs.onnx", np.random.default_rng(0).integers(0, 255, (1, 16, 16, 3))
    export(around(), path, 1, False)
    macs = count_macs(onnx.load(path), (1, 3, 16, 16))
    static_quantisation(onnx.load(path), path, images, quant_format=quantization.QuantFormat.QOperator)
    # Its weights are random, which is no reason to doubt the preset.
    assert facekit("import", path, "--preset", "arcface", "--out", "ours.onnx").status == 0
    assert count_macs(onnx.load("ours.onnx"), (1, 3, 16, 16)) == macs
    with pytest.raises(FacekitError, match="QLinearConv"):
        Network.load("ours.onnx")


def test_a_model_that_mixes_the_faces_of_a_batch_is_refused(tmp_path):
    export(around(MixFaces()), tmp_path / "theirs.onnx", 1, False)
    with pytest.raises(FacekitError, match="size of the batch"):
        import_model(tmp_path / "theirs.onnx", "arcface")


def test_layers_whose_shapes_onnx_cannot_infer_are_counted(edgeface, tmp_path):
    from torchvision.models import shufflenet_v2_x1_0

    assert count_macs(onnx.load(edgeface), (1, 3, 112, 112)) == 47_297_978
    with warnings.catch_warnings(action="ignore"):
        free = {"input_names": ["input"], "dynamic_axes": {"input": {0: "batch"}}, "dynamo": False}
        module = shufflenet_v2_x1_0(num_classes=128).eval()
        torch.onnx.export(module, (torch.zeros(1, 3, 112, 112),), tmp_path / "theirs.onnx", **free)
    model = import_model(tmp_path / "theirs.onnx", "arcface")
    assert count_macs(model.parse(), (1, 3, 112, 112)) == pytest.approx(39.5e6, rel=0.002)


def one_layer(operator, weight_shape, **attributes):
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", "w"], ["y"], **attributes)],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 4, 5])],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.ones(weight_shape, np.float32), "w")],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])


def test_other_products_are_counted_or_named():
    assert count_macs(one_layer("ConvTranspose", (3, 7, 2, 2), strides=[2, 2]), (1, 3, 4, 5)) == 60 * 7 * 4
    assert count_macs(one_layer("Einsum", (5, 7), equation="...i,ij->...j"), (1, 3, 4, 5)) == 60 * 7
    fused = one_layer("FusedMatMul", (5, 7), domain="com.microsoft")
    fused.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    with pytest.raises(FacekitError, match=r"cannot be counted.*FusedMatMul"):
        count_macs(fused, (1, 3, 4, 5))
