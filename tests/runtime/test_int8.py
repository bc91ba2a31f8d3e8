import numpy as np
import pytest

from facekit import FacekitError, Pipeline
from facekit.core.card import ModelCard
from facekit.runtime.agreement import agreement
from facekit.runtime.candidates import sound_sessions
from facekit.runtime.engine import Compute, Engine
from facekit.runtime.int8 import rounding
from facekit.runtime.int8.rounding import Rounding
from facekit.runtime.model_file import ModelFile
from facekit.runtime.quantisation import quantise
from facekit.runtime.samples import sample_pixels
from facekit.runtime.sessions.base import Choice
from facekit.runtime.sessions.table import open_session

CARD = ModelCard("tiny", input_size=(16, 16))
FACES = sample_pixels(CARD, 64)


def test_uneven_channels_keep_their_precision_and_the_mean_output_stays():
    random = np.random.default_rng(0)
    inputs = random.gamma(2, size=(2000, 8)) * np.geomspace(1, 30, 8)
    weights = random.normal(size=(5, 8)) / np.geomspace(1, 30, 8)
    fitted = Rounding.fit(weights[None, :, :, None], inputs)
    levels = np.round(inputs * fitted.balance / fitted.step + fitted.zero).clip(0, 255) - fitted.zero
    error = fitted.step * levels @ fitted.weights[0, :, :, 0].T * fitted.weight_steps - inputs @ weights.T
    assert np.abs(error.mean(0)).max() > 1e-2 and np.abs((error + fitted.correction).mean(0)).max() < 1e-5
    assert error.std() < 0.04 * (inputs @ weights.T).std(0).mean()
    assert 2 * 255 * int(np.abs(fitted.weights).max()) < 2**15


def test_every_kind_of_layer_in_int8_and_back_in_floats(graph_of):
    body = """
        k = Identity(w)
        a = Conv<pads=[1, 1, 1, 1]>(x, k) b = Conv<group=8, pads=[1, 1, 1, 1]>(a, d) c = Conv<group=2>(b, g)
        s = Constant<value_ints=[0, 4, -1]>() r = Reshape(c, s) m = MatMul(r, p) f = Flatten(m)
        h = Gemm<alpha=2.0, beta=3.0>(f, q, t) y = Gemm<transB=1>(h, u)"""
    weights = {"w": (8, 3, 3, 3), "d": (8, 1, 3, 3), "g": (4, 4, 1, 1), "p": (256, 6), "q": (24, 12), "u": (9, 12)}
    model = ModelFile.in_memory(graph_of(body, t=(12,), **weights), CARD)
    quantised = quantise(model, FACES, "small", aim=0.9)
    assert (quantised.rounded, quantised.in_floats) == (list("abcmhy"), [])
    (expected,) = Engine(model, Compute(1, "onnxruntime")).run(FACES)
    for choice in (Choice("openvino", "int8"), Choice("onnxruntime", "int8"), Choice("onnxruntime", "fp32")):
        (found,) = open_session(quantised.model, choice, 1).run(FACES)
        assert 0.995 < agreement([expected.reshape(1, -1)], [found.reshape(1, -1)]) < 1


def test_a_sensitive_layer_stays_in_floats(graph_of):
    # The second layer's input is a small signal on a large offset, which rounding wipes out.
    body = "a = Conv(x, w) o = Add(a, offset) r = Relu(o) b = Conv(r, v) c = Sub(b, back) e = Conv(c, u) y = Flatten(e)"
    v = np.random.default_rng(1).normal(size=(4, 4, 1, 1))
    graph = graph_of(body, w=(4, 3, 3, 3), offset=2000, v=v, back=2000 * v.sum(1), u=(4, 4, 1, 1))
    quantised = quantise(ModelFile.in_memory(graph, CARD), FACES, "small")
    assert (quantised.rounded, quantised.in_floats) == (["a", "e"], ["b"])
    with pytest.raises(FacekitError, match="no layer can be in int8"):
        quantise(ModelFile.in_memory(graph, CARD), FACES, "small", aim=1)


def test_int8_whose_sums_overflow_is_never_run(graph_of, monkeypatch):
    """Full 8-bit weights, as earlier files have. They overflow only on x86 without VNNI."""
    monkeypatch.setattr(rounding, "LARGEST_WEIGHT", 127)
    signs = np.random.default_rng(0).choice([-1, 1], (16, 16, 1, 1))
    graph = graph_of("a = Conv(x, w) b = Conv(a, v) y = Flatten(b)", w=np.ones((16, 3, 1, 1)), v=signs)
    model = ModelFile.in_memory(graph, CARD)
    expected = Engine(model, Compute(1, "onnxruntime")).run(FACES)
    sessions = sound_sessions(quantise(model, FACES, "old").model, 1, ["openvino", "onnxruntime"], None)
    assert len(sessions) >= 3 and all(agreement(expected, session.run(FACES)) > 0.98 for session in sessions)


def test_edgeface_keeps_its_embeddings(edgeface, lfw):
    crops = [lfw / "crops" / name for name in (lfw / "unpaired.txt").read_text().split()[::24]]
    quantised = quantise(ModelFile.open(edgeface), crops[:48], "small").model
    expected = Pipeline(edgeface, runtime="onnxruntime").embedder.embed_all(crops[48:] * 2)
    # Several streams that start together once got wrong weights from a quantised file in floats.
    for precision in ("int8", "fp32", "fp32"):
        found = Pipeline(quantised, threads=2, runtime="openvino", precision=precision).embedder.embed_all(
            crops[48:] * 2
        )
        assert (found * expected).sum(1).mean() > 0.99 and (found * expected).sum(1).min() > 0.94


def test_later_inputs_make_up_for_the_rounding_of_earlier_ones():
    random = np.random.default_rng(0)
    weights = random.normal(size=(1, 8, 32, 1)).astype(np.float32)
    inputs = (random.normal(size=(500, 6)) @ random.normal(size=(6, 32))).astype(np.float32)

    def error(rounding):
        found = rounding.weights[0, :, :, 0] * rounding.weight_steps[:, None] * rounding.balance
        return (inputs @ (found - weights[0, :, :, 0]).T).var()

    # Too few samples leave the plain rounding.
    assert error(Rounding.fit(weights, inputs)) < error(Rounding.fit(weights, inputs[:90])) / 3
