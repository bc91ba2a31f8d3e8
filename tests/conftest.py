import gc
import itertools
import json
import logging
import os
import shutil
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import cv2
import onnx
import pytest
import threadpoolctl
from filelock import FileLock
from onnx import helper, numpy_helper

from facekit import Pipeline
from facekit.cli.main import main
from facekit.core.card import ModelCard
from facekit.core.image import encode_image, read_image, resize
from facekit.evaluation import hard_faces, hard_scenes, latency
from facekit.evaluation.photo_calibration import calibrate_on_photos
from facekit.evaluation.subjects import CropSource
from facekit.runtime import tuning
from facekit.runtime.importing import import_model
from facekit.runtime.model_file import ModelFile
from facekit.runtime.timing import median_milliseconds

SHARED = Path(__file__).parents[2] / "shared"
CONNECTIONS = []
# The files with the longest tests.
SLOW = ("processes", "guides", "prune", "commands", "backbones", "interruptions", "detectors", "demo")


def note_connection(event, arguments):
    # A local socket's address is a path.
    if event == "socket.getaddrinfo" or (event in ("socket.connect", "socket.sendto") and type(arguments[1]) is tuple):
        CONNECTIONS.append(arguments[:2])


sys.addaudithook(note_connection)


def pytest_configure(config):
    # Every library takes all the cores that it sees, and spinning threads of two workers slow both several times.
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, worker = sorted(os.sched_getaffinity(0)), int(config.workerinput["workerid"].removeprefix("gw"))
        own = cores[worker % len(cores) :: config.workerinput["workercount"]]
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = str(len(own))
        cv2.setNumThreads(len(own))
        threadpoolctl.threadpool_limits(len(own))
    # Each full collection walks the millions of objects that torch has imported.
    gc.set_threshold(50_000, 20, 20)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each worker gets an equal slice of the list. Slow files go first in theirs, so that none ends the run alone."""
    if workers := getattr(config, "workerinput", {}).get("workercount"):
        files = [[item for item in items if item.path.stem == f"test_{name}"] for name in SLOW]
        ordered = [item for item in items if item.path.stem.removeprefix("test_") not in SLOW]
        for worker in range(workers):
            start = worker * len(items) // workers
            ordered[start:start] = itertools.chain(*files[worker::workers])
        items[:] = ordered


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # The command does this before OpenCV is imported; here it already is.
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        # No test judges a time, so reports need not measure one well.
        patch.setattr(latency, "median_milliseconds", lambda jobs, *_, **__: median_milliseconds(jobs, 0.05, 3))
        patch.setattr(tuning, "SECONDS", 0.02)
        patch.setattr(hard_faces, "MOST_FACES", 24)
        patch.setattr(hard_scenes, "MOST_BLURRED", 4)
        patch.setenv("FACEKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("FACEKIT_MODEL", "FACEKIT_DETECTOR", "FACEKIT_DEBUG", "FACEKIT_ZOO"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the research data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def lfw(shared):
    return shared / "data/lfw"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def once(tmp_path_factory, models, request):
    """Gives a worker its own copy of a model file that only the first to ask for it has to write."""
    run = tmp_path_factory.getbasetemp()
    common = run.parent if hasattr(request.config, "workerinput") else run

    def made(name, write):
        with FileLock(common / f"{name}.lock"):
            if not (common / name).exists():
                write(common / name)
        return Path(shutil.copy(common / name, models))

    return made


@pytest.fixture(scope="session")
def uncalibrated(shared, models):
    import_model(shared / "data/models/mobilefacenet_casia.onnx", "arcface", "tests only", "CASIA").save(
        models / "raw.onnx"
    )
    return models / "raw.onnx"


@pytest.fixture(scope="session")
def recogniser(uncalibrated, lfw, once):
    return once("recogniser.onnx", lambda out: calibrated(uncalibrated, lfw).save(out))


def calibrated(uncalibrated, lfw):
    names = (lfw / "train-outside-folds-1-3.txt").read_text().split()[:2400:2]
    photos, people = [lfw / "crops" / name for name in names], [name.split("/")[0] for name in names]
    pipeline = Pipeline(uncalibrated)
    calibration = calibrate_on_photos(
        pipeline.embedder, CropSource(pipeline, aligned=True), photos, people, 1e-3, "lfw"
    ).calibration
    return pipeline.embedder.model.with_card(name="mobilefacenet", calibration=calibration)


@pytest.fixture(scope="session")
def sface(shared, once):
    source = shared / "data/models/face_recognition_sface_2021dec_int8bq.onnx"
    return once("sface.onnx", lambda out: import_model(source, "sface").save(out))


@pytest.fixture(scope="session")
def edgeface(shared, once):
    source = shared / "data/models/edgeface_xxs.onnx"
    return once("edgeface.onnx", lambda out: import_model(source, "arcface").save(out))


@pytest.fixture(scope="session")
def tiny(models):
    """A recogniser of 32 x 32 crops with random weights. It tells the AT&T people apart, and costs next to nothing."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    shapes = {"x": ["n", 3, 32, 32], "y": ["n", 32]}
    layers = {"a": nn.Conv2d(3, 64, 4, 4), "b": nn.Conv2d(64, 64, 2, 2), "c": nn.Conv2d(64, 32, 4)}
    nodes = [
        helper.make_node("Conv", ["x", "a"], ["1"], "first", strides=[4, 4]),
        helper.make_node("Tanh", ["1"], ["2"]),
        helper.make_node("Conv", ["2", "b"], ["3"], "second", strides=[2, 2]),
        helper.make_node("Tanh", ["3"], ["4"]),
        helper.make_node("Conv", ["4", "c"], ["5"], "third"),
        helper.make_node("Flatten", ["5"], ["y"]),
    ]
    ends = ([helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, shape)] for x, shape in shapes.items())
    weights = [numpy_helper.from_array(layer.weight.detach().numpy(), name) for name, layer in layers.items()]
    graph = helper.make_graph(nodes, "tiny", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    ModelFile.in_memory(model, ModelCard("tiny", input_size=(32, 32))).save(models / "tiny.onnx")
    return models / "tiny.onnx"


@pytest.fixture(scope="session")
def yunet(shared, once):
    source = shared / "data/models/face_detection_yunet_2023mar.onnx"
    return once("yunet.onnx", lambda out: import_model(source, "yunet").save(out))


@pytest.fixture(scope="session")
def scrfd(shared, once):
    source = shared / "data/models/det_500m.onnx"
    return once("scrfd.onnx", lambda out: import_model(source, "scrfd").save(out))


@pytest.fixture(scope="session")
def mtcnn(once):
    def export(out):
        assert main(["export", "mtcnn", "--out", str(out)]) == 0

    return once("mtcnn.onnx", export)


@pytest.fixture(scope="session")
def pipeline(recogniser, yunet):
    return Pipeline(recogniser, yunet)


@pytest.fixture(scope="session")
def portraits(lfw, pipeline):
    """Three photos each of four people, with nobody else in them."""
    people = {}
    for folder in sorted((lfw / "photos").iterdir()):
        files = sorted(folder.iterdir())
        alone = [file for file in files if len(pipeline.detect(file)) == 1] if len(files) > 3 else []
        if len(alone) >= 3:
            people[folder.name] = alone[:3]
        if len(people) == 4:
            return people


@pytest.fixture(scope="session")
def portrait(portraits):
    return next(iter(portraits.values()))[0]


@pytest.fixture(scope="session")
def att(tmp_path_factory):
    """Twenty AT&T people, cut square, which is near enough to aligned for small training runs."""
    from facekit.jobs.demo import att_photo

    root = tmp_path_factory.mktemp("att")
    for person in range(1, 21):
        (root / f"s{person}").mkdir()
        for number in range(1, 7):
            crop = resize(read_image(att_photo(person, number))[14:106], 112, 112)
            (root / f"s{person}/{number}.png").write_bytes(encode_image(crop, "crop.png"))
    return root


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def refused(self, *words):
        """Status 2, no result, and one line with these words."""
        assert (self.status, self.out) == (2, ""), self
        assert len(self.err.splitlines()) == 1 and "unexpected" not in self.err, self.err
        for word in words:
            assert str(word) in self.err


@pytest.fixture
def facekit(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        """Every command in every test is thereby checked to stay off the network."""
        capfd.readouterr()
        CONNECTIONS.clear()
        status = main([str(argument) for argument in arguments])
        assert not CONNECTIONS, f"it reached for {CONNECTIONS}"
        return Outcome(status, *capfd.readouterr())

    yield run
    # Its stream closes with this test.
    logging.getLogger("facekit").handlers.clear()


@pytest.fixture
def with_models(recogniser, yunet, monkeypatch):
    monkeypatch.setenv("FACEKIT_MODEL", str(recogniser))
    monkeypatch.setenv("FACEKIT_DETECTOR", str(yunet))


@pytest.fixture(scope="session")
def write_records():
    """Writes (labels, payload) records as MXNet does, splitting them wherever the magic number stands."""
    magic = struct.pack("<I", 0xCED7230A)

    def frames(labels, payload):
        header = (0, labels) if isinstance(labels, int | float) else (len(labels), 0)
        content = struct.pack(f"<IfQQ{header[0]}f", *header, 0, 0, *(labels if header[0] else ())) + payload
        cuts = [at for at in range(0, len(content), 4) if content[at : at + 4] == magic] if magic in content else []
        parts = [content[start + 4 : end] for start, end in zip([-4, *cuts], [*cuts, len(content)], strict=True)]
        kinds = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
        return b"".join(
            magic + struct.pack("<I", kind << 29 | len(part)) + part + bytes(-len(part) % 4)
            for kind, part in zip(kinds, parts, strict=True)
        )

    def write(path, records):
        written = [frames(*record) for record in records]
        offsets = itertools.accumulate(map(len, written[:-1]), initial=0)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"".join(written))
        lines = [f"{key}\t{offset}\n" for key, offset in enumerate(offsets)]
        path.with_suffix(".idx").write_text("".join(reversed(lines)))
        return path

    return write


@pytest.fixture(scope="session")
def outcome():
    return Outcome


@pytest.fixture(scope="session")
def wider(shared):
    return shared / "data/wider"
