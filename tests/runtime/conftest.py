import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from facekit.core.card import ModelCard
from facekit.runtime.model_file import ModelFile


@pytest.fixture(scope="session")
def graph_of():
    """A graph from `x`, of 3 x 16 x 16, to `y`. Each weight is given as an array, or as a shape to fill at random."""

    def build(body, opset=17, **weights):
        model = onnx.parser.parse_model(
            f'<ir_version: 9, opset_import: ["" : {opset}]> g (float[N, 3, 16, 16] x) => (float[N, D] y) {{ {body} }}'
        )
        random = np.random.default_rng(0)
        for name, value in weights.items():
            array = random.normal(0, 0.4, value) if isinstance(value, tuple) else np.array(value)
            model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
        for node in model.graph.node:
            node.name = f"/{node.output[0]}/{node.op_type}"
        return model

    return build


@pytest.fixture
def tiny(graph_of, tmp_path, monkeypatch):
    """The path of a small recogniser, with an empty cache."""
    monkeypatch.setenv("FACEKIT_CACHE", str(tmp_path / "cache"))
    body = "a = Conv(x, w) b = PRelu(a, slope) c = Conv(b, v) d = Flatten(c) y = Gemm<transB=1>(d, m)"
    graph = graph_of(body, w=(16, 3, 3, 3), slope=(16, 1, 1), v=(8, 16, 1, 1), m=(32, 8 * 14 * 14))
    ModelFile.in_memory(graph, ModelCard("tiny", input_size=(16, 16))).save(tmp_path / "tiny.onnx")
    return tmp_path / "tiny.onnx"
