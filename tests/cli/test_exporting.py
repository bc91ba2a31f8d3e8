import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from facekit import Pipeline
from facekit.core.card import ModelCard
from facekit.runtime import optimising, tuning
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import layer_name
from facekit.runtime.quantisation import quantise


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(optimising, "SECONDS", 0.01)


@pytest.fixture
def most_rewritten_wins(monkeypatch):
    for module in (optimising, tuning):
        monkeypatch.setattr(module, "fastest", lambda jobs, *_: len(jobs) - 1)


def profiled(facekit, model, *settings):
    facts = facekit("bench", "--model", model, "--profile", "p.json", "--json", "--threads", 1, *settings).json
    with open("p.json") as file:
        return facts, json.load(file)["layers"]


def layers_of(model):
    nodes = ModelFile.open(model).parse().graph.node
    return list(dict.fromkeys(layer_name(node) for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")))


@pytest.mark.usefixtures("most_rewritten_wins")
def test_an_export_for_a_runtime_is_the_same_model(facekit, recogniser, lfw):
    facts = facekit("export", recogniser, "--for", "onnxruntime", "--out", "fast.onnx", "--json").json
    assert facts["rewrites"] == ["prelu"] and facts["target"] == "onnxruntime"
    source, fast = ModelFile.open(recogniser), ModelFile.open("fast.onnx")
    assert fast.card == replace(source.card, lineage=(source.fingerprint,))
    images = {"input": np.random.default_rng(0).uniform(-1, 1, (5, 3, 112, 112)).astype(np.float32)}
    expected, found = (onnxruntime.InferenceSession(x.content).run(None, images)[0] for x in (source, fast))
    assert found == pytest.approx(expected, abs=1e-4)
    crop = next(lfw.glob("crops/Aaron_Eckhart/*"))
    assert facekit("enroll", "people.db", crop, "--name", "ann", "--aligned", "--model", recogniser).status == 0
    assert "ann" in facekit("identify", "people.db", crop, "--aligned", "--model", "fast.onnx").out
    facts, layers = profiled(facekit, "fast.onnx", "--runtime", "onnxruntime")
    assert (facts["macs"], facts["rewrites"]) == (189_408_256, ["prelu"])
    assert list(layers) == layers_of(recogniser) and min(layers.values()) > 0


@pytest.mark.parametrize("target", ["openvino", "opencv"])
def test_a_model_with_nothing_to_gain_is_written_as_it_is(facekit, tiny, target):
    assert "no rewrite makes it faster" in facekit("export", tiny, "--for", target, "--out", "same.onnx").out
    assert ModelFile.open("same.onnx").content == tiny.read_bytes()


@pytest.mark.usefixtures("most_rewritten_wins")
def test_a_detector_with_joined_outputs_keeps_its_faces_and_its_layers(facekit, yunet, lfw):
    facts = facekit("export", yunet, "--for", "onnxruntime", "--out", "fast.onnx", "--json").json
    photo = next(lfw.glob("photos/*/*"))
    before, after = (Pipeline(detector=x, precision="fp32").detect(photo)[0] for x in (yunet, "fast.onnx"))
    assert facts["rewrites"] == ["siblings"] and after.box == pytest.approx(before.box, abs=0.01)
    assert set(profiled(facekit, "fast.onnx", "--runtime", "onnxruntime")[1]) == set(layers_of(yunet))


def test_export_refuses_what_it_cannot_do(facekit, mtcnn, yunet):
    facekit("export", mtcnn, "--for", "opencv", "--out", "x.onnx").refused("cannot be rewritten")
    facekit("export", yunet, "--for", "tensorrt", "--out", "x.onnx").refused("tensorrt", "opencv")
    facekit("export", yunet, "--int8", "--images", ".", "--out", "x.onnx").refused("is a detector")


@pytest.mark.usefixtures("most_rewritten_wins")
def test_a_profile_keeps_the_layers_of_a_rewritten_model(facekit, edgeface):
    facts, layers = profiled(facekit, edgeface, "--runtime", "openvino", "--precision", "fp32")
    assert len(facts["rewrites"]) == 3 and list(layers) == layers_of(edgeface)
    assert min(time for name, time in layers.items() if "_fc" in name or "conv_dw" in name) > 0


def test_a_profile_has_the_time_of_int8_layers(facekit, uncalibrated, lfw):
    quantise(ModelFile.open(uncalibrated), sorted(lfw.glob("crops/Ab*/*"))[:8], "small", 0).model.save("small.onnx")
    for runtime in ("openvino", "onnxruntime"):
        layers = profiled(facekit, "small.onnx", "--runtime", runtime, "--precision", "int8")[1]
        assert list(layers) == layers_of(uncalibrated) and min(layers.values()) > 0


def test_a_profile_replaces_no_other_file(facekit, yunet, tmp_path):
    shutil.copy(yunet, "model.onnx")
    (tmp_path / "notes.json").write_text("{}")
    for out in ("model.onnx", "notes.json"):
        facekit("bench", "--model", "model.onnx", "--profile", out).refused(out)
    assert (tmp_path / "model.onnx").read_bytes() == yunet.read_bytes()


@pytest.fixture
def parent(recogniser, facekit):
    """With a threshold at a rate that few people can measure."""
    model = ModelFile.open(recogniser)
    model.with_card(calibration=replace(model.card.calibration, far=0.1)).save("parent.onnx")
    return "parent.onnx"


def test_int8_keeps_the_embeddings_and_gets_a_threshold_of_its_own(facekit, parent, lfw, tmp_path):
    for person in [folder for folder in sorted(lfw.glob("crops/[AB]*")) if len(list(folder.iterdir())) == 2][:45]:
        shutil.copytree(person, tmp_path / "faces" / person.name)
    command = ("export", parent, "--int8", "--images", "faces", "--out", "small.onnx", "--min-agreement", 0.98)
    before, after = facekit(*command, "--json").json.values()
    assert after["agreement"] > 0.99 and after["bytes"] < before["bytes"] / 2.5 and after["float_layers"] == []
    card = ModelFile.open("small.onnx").card
    assert (card.licence, card.parent, card.calibration.far) == ("tests only", "mobilefacenet", 0.1)
    assert card.calibration.threshold != before["calibration"]["threshold"]


def test_int8_from_unlabelled_photos_of_a_parent_with_a_threshold(facekit, parent, lfw, tmp_path):
    (tmp_path / "faces").mkdir()
    for name in (lfw / "unpaired.txt").read_text().split()[::30]:
        shutil.copy(lfw / "crops" / name, tmp_path / "faces")
    outcome = facekit("export", parent, "--int8", "--images", "faces", "--out", "small.onnx", "--min-agreement", 0.98)
    assert outcome.status == 0 and "50 of its 50 layers are in int8" in outcome.out, outcome
    assert ModelFile.open("small.onnx").card.calibration.far == 0.1


def test_int8_that_is_too_rough_or_too_slow_is_not_written(facekit, att, tmp_path, monkeypatch):
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[N, 3, 112, 112] x) => (float[N, D] y)'
        "{ a = Conv<strides=[28, 28]>(x, w) y = Flatten(a) }"
    )
    weights = np.random.default_rng(0).normal(size=(4, 3, 28, 28)).astype(np.float32)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    ModelFile.in_memory(graph, ModelCard("tiny")).save("tiny.onnx")
    command = ("export", "tiny.onnx", "--int8", "--images", att, "--out", "small.onnx", "--threads", 1)
    facekit(*command, "--min-agreement", 1).refused("nothing was written")
    times = iter([1.0, 2.0, 2.0, 1.0])
    monkeypatch.setattr(optimising, "median_milliseconds", lambda *_, **__: [next(times)])
    facekit(*command, "--for", "onnxruntime").refused("int8 takes 2.00 ms and floats take 1.00 ms")
    assert not (tmp_path / "small.onnx").exists()
    before, after = facekit(*command, "--for", "openvino", "--json").json.values()
    assert (after["target"], before["target_ms"], after["target_ms"]) == ("openvino", 2, 1)
