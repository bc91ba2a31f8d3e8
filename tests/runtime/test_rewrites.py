import math
from collections import Counter

import numpy as np
import onnx
import pytest

from facekit.runtime.conventions import Convention
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_run import runner
from facekit.runtime.onnx_shapes import layer_name
from facekit.runtime.rewrites.table import REWRITES, apply_rewrites, undo_rewrites
from facekit.runtime.samples import sample_pixels

IMAGES = np.random.default_rng(0).normal(size=(3, 3, 16, 16)).astype(np.float32)
SLOPES = {"below 1": [-0.5, 0, 0.25, 1], "above 1": [-0.5, 0, 1, 1.7]}
GELUS = {
    "half last": "q = Div(b, root) e = Erf(q) p = Add(e, one) m = Mul(b, p) c = Mul(m, half)",
    "half inside": "q = Div(b, root) e = Erf(q) p = Add(e, one) m = Mul(half, p) c = Mul(b, m)",
    "half first": "q = Div(b, root) e = Erf(q) p = Add(one, e) m = Mul(b, half) c = Mul(m, p)",
    "one operator": "c = Gelu(b)",
}


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def layers(model):
    return [layer_name(node) for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]


def there_and_back(model, expected_rewrites, images=IMAGES):
    """Checks the outputs at each step and the layers' names at the end. Returns the rewritten graph's operators."""
    (expected,), names, untouched = runner(model)(images), layers(model), model.SerializeToString()
    assert not undo_rewrites(model) and model.SerializeToString() == untouched
    assert apply_rewrites(model, REWRITES) == expected_rewrites
    rewritten = operators(model)
    for _ in ("rewritten", "undone"):
        onnx.checker.check_model(model)
        assert np.abs(runner(model)(images)[0] - expected).max() < 2e-4 * np.abs(expected).max()
        undo_rewrites(model)
    assert layers(model) == names
    return rewritten


@pytest.mark.parametrize("slopes", SLOPES)
@pytest.mark.parametrize(
    "middle",
    [
        "c = PRelu(a, slope)",
        "b = Conv<group=4, strides=[2, 2], pads=[1, 1, 1, 1]>(a, d, t) c = PRelu(b, slope)",
        "n = Conv<group=4>(a, d) b = BatchNormalization(n, s, t, s, variance) c = PRelu(b, slope)",
        "b = Conv<group=4>(a, d) p = PRelu(b, slope) c = Add(p, b)",
        "b = Conv<group=4>(a, d) p = PRelu(b, slope) q = Conv<group=4>(p, d) c = PRelu(q, slope)",
        "b = Add(a, a) c = PRelu(b, slope)",
    ],
    ids=["dense", "depthwise", "batch norm", "read twice", "shared weights", "after a sum"],
)
def test_prelu(graph_of, middle, slopes):
    weights = {"w": (4, 3, 3, 3), "d": (4, 1, 3, 3), "s": (4,), "t": (4,), "variance": [1, 2, 3, 4]}
    slope = np.reshape(SLOPES[slopes], (4, 1, 1))
    model = graph_of(f"a = Conv(x, w) {middle} y = Flatten(c)", slope=slope, **weights)
    assert "PRelu" not in there_and_back(model, ("prelu",))
    assert operators(model)["PRelu"] == middle.count("PRelu")


def test_two_branches_that_only_look_like_a_split_prelu_stay(graph_of):
    body = "a = Conv(x, u) b = Conv(x, v) r = Relu(b) c = Add(a, r) y = Flatten(c)"
    assert not undo_rewrites(graph_of(body, u=(4, 3, 3, 3), v=(4, 3, 3, 3)))


def test_narrow_convolutions_of_one_map_are_joined_only_if_they_are_alike(graph_of):
    body = """a = Conv(x, u, bias) b = Conv(x, v) r = Relu(a) c = Conv<dilations=[2, 2], pads=[1, 1, 1, 1]>(x, w)
        d = Conv(x, wide) e = Concat<axis=1>(b, r, c, d) y = Flatten(e)"""
    model = graph_of(body, u=(2, 3, 3, 3), bias=(2,), v=(8, 3, 3, 3), w=(4, 3, 3, 3), wide=(32, 3, 3, 3))
    assert there_and_back(model, ("siblings",))["Conv"] == 3


def test_slopes_along_another_axis_stay(graph_of):
    assert not apply_rewrites(graph_of("c = PRelu(x, slope) y = Flatten(c)", slope=(16,)), REWRITES)


@pytest.mark.parametrize(("gelu", "opset"), list(zip(GELUS, (17, 18, 17, 20), strict=True)))
def test_a_convnext_block(graph_of, gelu, opset):
    body = f"""
        a = Conv(x, w) l = Transpose<perm=[0, 2, 3, 1]>(a) n = LayerNormalization<epsilon=0.01>(l, gain, shift)
        h = MatMul(n, up) b = Add(bias, h) {GELUS[gelu]} d = MatMul(c, down) s = Mul(gain, d)
        f = Transpose<perm=[0, 3, 1, 2]>(s) r = Add(a, f) y = Flatten(r)"""
    weights = {"w": (6, 3, 3, 3), "gain": (6,), "shift": (6,), "up": (6, 14), "bias": (14,), "down": (14, 6)}
    model = graph_of(body, opset, root=math.sqrt(2), one=1, half=0.5, **weights)
    rewritten = there_and_back(model, ("pointwise", "layer_norm", "gelu"))
    assert rewritten.keys().isdisjoint({"Transpose", "MatMul", "LayerNormalization", "Erf", "Gelu"})
    assert (operators(model)["LayerNormalization"], operators(model)["Erf"]) == (1, 1)


@pytest.mark.parametrize(("names", "error"), [(["gelu"], 1e-5), (["gelu", "rough_gelu"], 0.0012)])
def test_the_polynomial_is_gelu_everywhere(graph_of, names, error):
    model = graph_of("c = Gelu(x) y = Flatten(c)", 20)
    assert apply_rewrites(model, names) == (names[-1],)
    x = np.r_[np.linspace(-8, 8, 7680 - 4), -1e4, -100, 100, 1e4].astype(np.float32)
    exact = [value * (1 + math.erf(value / math.sqrt(2))) / 2 for value in x.tolist()]
    assert (
        np.abs(runner(model)(x.reshape(-1, 3, 16, 16))[0].ravel() - exact) <= np.maximum(error, 1e-5 * abs(x))
    ).all()


@pytest.mark.parametrize(
    ("fixture", "rewrites"),
    [("uncalibrated", ("prelu",)), ("sface", ("prelu",)), ("edgeface", ("pointwise", "layer_norm", "gelu"))],
)
def test_published_models(request, fixture, rewrites):
    model = ModelFile.open(request.getfixturevalue(fixture))
    there_and_back(model.parse(), rewrites, Convention.of(model.card).apply(sample_pixels(model.card, 2)))
