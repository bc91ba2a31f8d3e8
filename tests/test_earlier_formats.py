"""Files in the first version of each format. They are spelled out, so that no change to a writer can reach them."""

import hashlib
import json
import sqlite3
from contextlib import closing

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from facekit import Gallery, Pipeline
from facekit.core.image import read_image
from facekit.models.onnx_graph.reader import read_graph
from facekit.network import Network

CARD = """{"name": "old", "task": "recognition", "family": null, "input_size": [112, 112], "colour": "RGB",
"mean": 127.5, "std": 128, "alignment": "five_point", "quantised": false, "calibration": {"far": 0.001, "thresholds":
{"0.1": 0.8, "0.01": 0.85, "0.001": 0.9}, "people": 60, "impostor_pairs": 28000}, "published_threshold": null,
"min_score": null, "licence": "ours", "training_data": "staff", "parent": "older", "format_version": 1}"""
RANDOM = np.random.default_rng(0)
FIRST, SECOND = (RANDOM.normal(0, 0.05, shape).astype(np.float32) for shape in ((64, 3, 8, 8), (32, 64, 14, 14)))


def embedding(photo, first=FIRST, second=SECOND, top=0):
    pixels = (torch.tensor(read_image(photo)).permute(2, 0, 1)[None, :, top:] - 127.5) / 128
    hidden = functional.conv2d(pixels, torch.tensor(first), stride=8).tanh()
    return functional.normalize(functional.conv2d(hidden, torch.tensor(second)).flatten(1))[0].numpy()


@pytest.fixture
def model(tmp_path):
    nodes = [
        helper.make_node("Conv", ["x", "first.weight"], ["a"], "first", strides=[8, 8]),
        helper.make_node("Tanh", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "second.weight"], ["c"], "second"),
        helper.make_node("Flatten", ["c"], ["y"]),
    ]
    shapes = {"x": ["batch", 3, 112, 112], "y": ["batch", 32]}
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name, shape in shapes.items())
    weights = [numpy_helper.from_array(FIRST, "first.weight"), numpy_helper.from_array(SECOND, "second.weight")]
    graph = helper.make_graph(nodes, "facekit", *ends, weights)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    helper.set_model_props(proto, {"facekit.card": CARD})
    onnx.save(proto, tmp_path / "old.onnx")
    return tmp_path / "old.onnx"


def test_a_model_verifies_at_its_threshold(model, att):
    a, b = att / "s1/1.png", att / "s2/1.png"
    result = Pipeline(model, precision="fp32").verify(a, b, aligned=True)
    assert result.threshold == 0.9 and result.similarity == pytest.approx(embedding(a) @ embedding(b), abs=1e-4)


def test_a_gallery_names_its_people_and_takes_more(model, att, tmp_path):
    reading = b"((112, 112), 'RGB', 127.5, 128.0)"
    fingerprint = hashlib.sha256(onnx.load(model).graph.SerializeToString(deterministic=True) + reading).hexdigest()
    photos = {"Ann": att / "s1/1.png", "Zoë": att / "s2/1.png"}
    with closing(sqlite3.connect(tmp_path / "people.db")) as database, database:
        database.executescript("""
            CREATE TABLE model (fingerprint TEXT NOT NULL, name TEXT NOT NULL);
            CREATE TABLE faces (id INTEGER PRIMARY KEY, name TEXT NOT NULL, photo BLOB, digest TEXT NOT NULL,
                aligned INTEGER NOT NULL, embedding BLOB NOT NULL, UNIQUE (name, digest));
            PRAGMA application_id = 1718315380;
            PRAGMA user_version = 1;""")
        database.execute("INSERT INTO model VALUES (?, 'old')", (fingerprint,))
        for name, photo in photos.items():
            row = name, bytes(photo), hashlib.sha256(photo.read_bytes()).hexdigest(), embedding(photo).tobytes()
            database.execute("INSERT INTO faces VALUES (NULL, ?, ?, ?, 1, ?)", row)
    with Gallery(tmp_path / "people.db", Pipeline(model)) as gallery:
        queries = np.stack([embedding(photo) for photo in (*photos.values(), att / "s3/1.png")])
        assert [match.name for match in gallery.search(queries)] == ["Ann", "Zoë", None]
        gallery.enroll("Bo", att / "s3/1.png", aligned=True)
        gallery.remove("Ann")
        assert [match.name for match in gallery.search(queries)] == [None, "Zoë", "Bo"]


def save_checkpoint(path, architecture, arguments, state):
    record = {"architecture": architecture, "arguments": arguments, "card": CARD, "format_version": 1}
    state = {f"backbone.{key}": torch.as_tensor(value) for key, value in state.items()}
    torch.save({"facekit": json.dumps(record), "state_dict": state}, path)


def test_a_cut_and_trimmed_import_s_checkpoint_exports(facekit, att):
    def convolution(name, source, result, inputs, outputs, kernel, stride):
        sizes = {"in_channels": inputs, "out_channels": outputs, "kernel_size": [kernel] * 2, "stride": [stride] * 2}
        node = {"op": "Conv", "inputs": [source], "outputs": [result], "attributes": {"strides": [stride] * 2}}
        return node | {"layer": name, "kind": "Conv2d", "arguments": sizes | {"bias": False}}

    nodes = [
        convolution("first", "x", "a", 3, 64, 8, 8),
        {"op": "Tanh", "inputs": ["a"], "outputs": ["b"], "attributes": {}},
        convolution("second", "b", "c", 64, 32, 14, 1),
        {"op": "Flatten", "inputs": ["c"], "outputs": ["y"], "attributes": {}},
    ]
    arguments = {"nodes": nodes, "constants": {}, "source": "x", "results": {"y": 2}, "opset": 13}
    first, second = FIRST[:48], SECOND[:, :48, 1:]
    state = {"first.weight": first, "first.skipped_rows": [8, 0], "second.weight": second}
    save_checkpoint("old.ckpt", "facekit.models.onnx_graph.module.OnnxGraph", arguments, state)
    assert facekit("export", "old.ckpt", "--out", "new.onnx").status == 0
    pipeline, photo = Pipeline("new.onnx", precision="fp32"), att / "s1/1.png"
    assert pipeline.embed_subject(photo, aligned=True)[1] == pytest.approx(embedding(photo, first, second, 8), abs=1e-4)
    assert pipeline.verify(photo, photo, aligned=True).threshold == 0.9


def test_a_trained_backbone_s_checkpoint_loads_whole(tmp_path):
    state = {}

    def unit(name, inputs, outputs, kernel=1, slopes=True):
        state[f"{name}.0.weight"] = torch.randn(outputs, inputs, kernel, kernel)
        state.update({f"{name}.1.{x}": torch.rand(outputs) for x in ("weight", "bias", "running_mean", "running_var")})
        state[f"{name}.1.num_batches_tracked"] = torch.tensor(7)
        state.update({f"{name}.2.weight": torch.rand(outputs)} if slopes else {})

    unit("stem", 3, 8, 3), unit("stem_depthwise", 1, 8, 3)
    for block, (inputs, hidden, outputs) in enumerate([(8, 16, 8), (8, 32, 16), (16, 64, 16)]):
        unit(f"blocks.{block}.expand", inputs, hidden), unit(f"blocks.{block}.depthwise", 1, hidden, 3)
        unit(f"blocks.{block}.project", hidden, outputs, slopes=False)
    unit("widen", 16, 64), unit("pool", 1, 64, 7, slopes=False), unit("embed", 64, 32, slopes=False)
    arguments = {"input_size": [112, 112], "embedding_size": 32, "width": 0.125, "stream": 1, "blocks": [1, 0, 0, 0]}
    save_checkpoint(tmp_path / "old.ckpt", "facekit.models.backbones.mobilefacenet.MobileFaceNet", arguments, state)
    network = Network.load(tmp_path / "old.ckpt")
    assert all(value.equal(state[key]) for key, value in network.module.state_dict().items())
    assert (network.embedding_size, network.card.licence, network.card.calibration.threshold) == (32, "ours", 0.9)


def test_a_run_on_an_import_resumes_with_the_graph_that_it_saved(facekit, tiny, att, monkeypatch):
    def with_other_layers(*arguments):
        graph, state = read_graph(*arguments)
        graph["nodes"][0]["layer"] = "earlier"
        return graph, {key.replace("first.", "earlier."): value for key, value in state.items()}

    run = [f"model={tiny}", f"data.root={att}", "out=run", "data.holdout=0.3", "resume=auto"]
    with monkeypatch.context() as patch:
        patch.setattr("facekit.network.read_graph", with_other_layers)
        patch.setattr("facekit.network.FORMAT_VERSION", 1)
        assert facekit("train", *run, "trainer.max_epochs=1").status == 0
    assert facekit("train", *run, "trainer.max_epochs=2").status == 0
    assert "backbone.earlier.weight" in torch.load("run/checkpoints/last.ckpt")["state_dict"]


def test_a_profile_steers_a_cut(facekit, model, att, tmp_path):
    profile = '{"model": "old", "device": "a camera", "layers": {"first": 3.0, "second": 0.5}, "other_ms": 4.5, '
    (tmp_path / "device.json").write_text(profile + '"format_version": 1}')
    quick = ["recover.steps=0", "calibration_images=8", "cut.steps=1", "cut.trim=false", "data.holdout=0.3"]
    settings = [f"model={model}", f"data.root={att}", "out=new.onnx", "profile=device.json", "budget.latency=0.8"]
    parent, child = facekit("prune", *settings, *quick, "--json").json.values()
    # Most of that device's time is in no layer, so a fifth of it costs half of the channels.
    assert child["macs"] == parent["macs"] / 2
