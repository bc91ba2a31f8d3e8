import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from facekit.core.card import ModelCard
from facekit.runtime.model_file import ModelFile

SHAPES = {"x": ["n", 3, 32, 32], "y": ["n", 32]}


@pytest.fixture(scope="session")
def tiny(models):
    """A recogniser of 32 x 32 crops with random weights. It tells the AT&T people apart, and costs next to nothing."""
    torch.manual_seed(0)
    layers = {"a": nn.Conv2d(3, 64, 4, 4), "b": nn.Conv2d(64, 64, 2, 2), "c": nn.Conv2d(64, 32, 4)}
    nodes = [
        helper.make_node("Conv", ["x", "a"], ["1"], "first", strides=[4, 4]),
        helper.make_node("Tanh", ["1"], ["2"]),
        helper.make_node("Conv", ["2", "b"], ["3"], "second", strides=[2, 2]),
        helper.make_node("Tanh", ["3"], ["4"]),
        helper.make_node("Conv", ["4", "c"], ["5"], "third"),
        helper.make_node("Flatten", ["5"], ["y"]),
    ]
    ends = ([helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, shape)] for x, shape in SHAPES.items())
    weights = [numpy_helper.from_array(layer.weight.detach().numpy(), name) for name, layer in layers.items()]
    graph = helper.make_graph(nodes, "tiny", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    ModelFile.in_memory(model, ModelCard("tiny", input_size=(32, 32))).save(models / "tiny.onnx")
    return models / "tiny.onnx"


@pytest.fixture
def contents(tmp_path):
    """Every file under the working folder, to show that a command changed nothing."""
    return lambda: {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
