import json
import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from facekit import FacekitError
from facekit.export.to_onnx import check_against_torch, export
from facekit.models.fast_cpu import FastCpuBackward
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.models.onnx_graph.reader import read_graph
from facekit.models.onnx_graph.writer import write_graph
from facekit.network import Network
from facekit.pruning.graph.groups import find_groups
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.graph.surgery import cut
from facekit.pruning.graph.trimming import trim_steps, trimmed
from facekit.pruning.probe import Probe
from facekit.runtime.importing import import_model
from facekit.runtime.onnx_shapes import free_batch_and_widths, free_picture_size


@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_the_fast_backward_gives_torchs_gradients(half, tolerance):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1),
        nn.PReLU(8),
        nn.Conv2d(8, 8, 3, 2, 1, groups=8),
        nn.Conv2d(8, 8, (7, 5), padding=(3, 2), groups=8),
        nn.Conv2d(8, 8, (5, 4), groups=8),
    )
    model[1].weight.data.normal_()
    images = torch.randn(4, 3, 9, 8)
    with torch.autocast("cpu", enabled=half):
        plain = model(images)
        with FastCpuBackward():
            fast = model(images)
    assert type(fast.grad_fn) is not type(plain.grad_fn)
    expected, found = (
        torch.autograd.grad(x.float().square().sum(), [*model.parameters()], retain_graph=True) for x in (plain, fast)
    )
    for a, b in zip(expected, found, strict=True):
        assert (a - b).norm() <= tolerance * a.norm()


def run_onnx(model, images):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: images.numpy()})


@pytest.mark.parametrize("name", ["mobilefacenet_casia", "face_detection_yunet_2023mar", "yunet_n_dynamic", "det_500m"])
def test_published_files_are_read_and_written_back(shared, name):
    model = onnx.load(shared / f"data/models/{name}.onnx")
    size = (112, 112) if "casia" in name else None
    free_batch_and_widths(model, size) if size else free_picture_size(model)
    images = torch.rand(1, 3, *(size or (96, 128)))
    arguments, state = read_graph(model, images.shape)
    module = OnnxGraph(**json.loads(json.dumps(arguments)))
    module.load_state_dict(state)
    outputs = module.eval()(images)
    written = write_graph(module, list(images.shape))
    onnx.checker.check_model(written)
    for expected, ours, again in zip(
        run_onnx(model, images), [outputs] if size else outputs, run_onnx(written, images), strict=True
    ):
        np.testing.assert_allclose(ours.detach(), expected, atol=1e-4)
        np.testing.assert_allclose(again, expected, atol=1e-5)


def mxnet_style(path, middle="Dropout", **attributes):
    """As SFace and InsightFace's older files are laid out: scaling inside, batch 1, weights listed as inputs."""
    random = np.random.default_rng(0)
    shapes = {
        "conv_weight": (32, 3, 8, 8),
        "slope": (32, 1, 1),
        "fc_weight": (16, 32 * 14 * 14),
        "fc_bias": (16,),
    }
    shapes |= {f"{key}{width}": (width,) for key in "sbmv" for width in (32, 16)}
    weights = {
        name: random.uniform(0.1 if name[0] == "v" else -1, 1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    weights |= {
        "mean": np.float32([127.5]),
        "scale": np.float32([1 / 128]),
        "shape": np.array([1, 32 * 14 * 14]),
    }
    steps = [
        ("Sub", ["mean"], {}),
        ("Mul", ["scale"], {}),
        ("Conv", ["conv_weight"], {"strides": [8, 8]}),
        ("BatchNormalization", ["s32", "b32", "m32", "v32"], {"epsilon": 1e-3}),
        ("PRelu", ["slope"], {}),
        (middle, [], attributes),
        ("Reshape", ["shape"], {}),
        ("Gemm", ["fc_weight", "fc_bias"], {"transB": 1}),
        ("BatchNormalization", ["s16", "b16", "m16", "v16"], {}),
    ]
    nodes = [
        helper.make_node(op, [f"x{i}", *inputs], [f"x{i + 1}"], **extra) for i, (op, inputs, extra) in enumerate(steps)
    ]
    tensors = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    inputs = [
        helper.make_tensor_value_info("x0", 1, [1, 3, 112, 112]),
        *(helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in tensors),
    ]
    graph = helper.make_graph(nodes, "g", inputs, [helper.make_tensor_value_info("x9", 1, [1, 16])], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 9)], ir_version=3), path)
    return path


def test_an_mxnet_style_file_is_imported_cut_and_exported(tmp_path):

    model = import_model(mxnet_style(tmp_path / "old.onnx"), "arcface")
    assert (model.card.mean, model.card.std) == (0, 1)
    network = Network.from_onnx(model)
    check_against_torch(model, network)
    probe = Probe([(255 * torch.rand(2, 3, 112, 112), None)], None, None, None)
    layers = trace_layers(network.module, probe.example)
    (group,), _ = find_groups(network.module, layers, probe)
    cut(network.module, {group: torch.arange(16)})
    network.module = trimmed(
        network.module, layers, probe.example, trim_steps(network.module, layers, probe.example)[2]
    )
    assert len(export(network).content) < 0.5 * len(model.content)
    with pytest.raises(FacekitError, match="differs from torch"):
        check_against_torch(model, network)


def with_half_precision_weights(path):
    model = onnx.load(path)
    weights = model.graph.initializer[0]
    model.graph.node.insert(2, helper.make_node("Cast", ["half"], [weights.name], to=onnx.TensorProto.FLOAT))
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights).astype(np.float16), "half"))
    del model.graph.input[1]
    model.ir_version = 4
    onnx.save(model, path)
    return path


def test_a_file_keeps_the_fingerprint_that_version_0_1_gave_its_galleries(tmp_path):
    plain = import_model(mxnet_style(tmp_path / "old.onnx"), "arcface")
    assert (plain.fingerprint, plain.card.lineage) == (
        "9a8bb3383d71da473762bfe5fe7b58a438485fde4687573ee342e56d727f469f",
        (),
    )
    edited = import_model(with_half_precision_weights(tmp_path / "old.onnx"), "arcface")
    assert (
        edited.card.lineage == ("d39956d5a0ed562baf28d08fecfee3d2f5e02887bd30d2e7a899671e18b59b40",)
        and edited.fingerprint not in edited.card.lineage
    )


@pytest.mark.parametrize(("operator", "obstacles"), [("Atan", {}), ("LpNormalization", {"conv": "LpNormalization"})])
def test_an_operator_that_torch_lacks_runs_and_is_named_if_in_the_way(tmp_path, operator, obstacles):
    model = import_model(mxnet_style(tmp_path / "odd.onnx", operator, **({"axis": 1} if obstacles else {})), "sface")
    network = Network.from_onnx(model)
    check_against_torch(model, network)
    probe = Probe([(255 * torch.rand(2, 3, 112, 112), None)], None, None, None)
    groups, found = find_groups(network.module, trace_layers(network.module, probe.example), probe)
    assert (len(groups), found) == (1 - len(obstacles), obstacles)


@pytest.mark.parametrize("opset", [10, 18])
@pytest.mark.parametrize("padding", [{"pads": [0, 1, 1, 2]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}])
def test_uneven_padding(opset, padding):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["y"], strides=[2, 2], **padding),
        helper.make_node("MaxPool", ["y"], ["z"], kernel_shape=[3, 3], strides=[2, 2], **padding),
    ]
    ends = (
        [helper.make_tensor_value_info(name, 1, shape)] for name, shape in (("x", [1, 3, 12, 16]), ("z", [None] * 4))
    )
    graph = helper.make_graph(nodes, "g", *ends, [numpy_helper.from_array(torch.randn(4, 3, 3, 3).numpy(), "w")])
    model, images = (
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8),
        torch.randn(1, 3, 12, 16),
    )
    arguments, state = read_graph(model, images.shape)
    module = OnnxGraph(**arguments)
    module.load_state_dict(state)
    for found in (module(images).detach(), run_onnx(write_graph(module, [1, 3, 12, 16]), images)[0]):
        np.testing.assert_allclose(found, run_onnx(model, images)[0], atol=1e-4)


def test_a_checkpoint_that_names_code_does_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def naming(architecture, **arguments):
        return {"facekit": json.dumps({"format_version": 1, "architecture": architecture, "arguments": arguments})}

    timm_backbone = "facekit.models.backbones.timm_backbone.TimmBackbone"
    for content in (
        {"facekit": Trap()},
        naming("os.mkdir", path=str(tmp_path / "ran")),
        naming(timm_backbone, name="hf-hub:someone/model"),
    ):
        torch.save(content, tmp_path / "bad.ckpt")
        with pytest.raises(FacekitError, match=r"code|no model named"):
            Network.load(tmp_path / "bad.ckpt")
    assert not (tmp_path / "ran").exists()
