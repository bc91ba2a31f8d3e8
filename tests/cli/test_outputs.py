"""No command's output takes the place of an input, a gallery, another kind of file or a read-only one."""

import os
import shutil
from pathlib import Path

import pytest

from facekit import Gallery

PRUNE = "prune model=model.onnx data.root=att out=out.onnx pruning=magnitude cut.refit=false recover.steps=0"
# A command, and a file that it writes.
OUTPUTS = [
    ("calibrate --model model.onnx --images att --aligned --out out.onnx", "out.onnx"),
    ("evaluate --model model.onnx --images att --aligned --report out.html", "out.html"),
    ("bench --model model.onnx --profile out.json", "out.json"),
    ("export model.onnx --out out.onnx", "out.onnx"),
    ("export model.onnx --int8 --images att --out out.onnx", "out.onnx"),
    ("import model.onnx --preset arcface --out out.onnx", "out.onnx"),
    ("zoo pull model.onnx --out out.onnx", "out.onnx"),
    ("zoo push model.onnx team --name ours", "team/ours/README.md"),
    ("embed a.jpg --model model.onnx --out out.npz", "out.npz"),
    ("detect a.jpg --draw drawn", "drawn/a.jpg.faces.jpg"),
    ("identify people.db a.jpg a.mp4 --model model.onnx --draw drawn", "drawn/a.mp4.faces.mp4"),
    ("cluster att --aligned --model model.onnx --out out.csv", "out.csv"),
    ("cluster att --aligned --model model.onnx --report out.html", "out.html"),
    ("audit att --aligned --model model.onnx --out out.csv", "out.csv"),
    ("audit att --aligned --model model.onnx --report out.html", "out.html"),
    *((PRUNE, name) for name in ("out.onnx", "out.report.html", "out.report.json")),
]
# What stands in the output's place, and a word of the refusal.
OBSTACLES = {
    "a gallery": (lambda out, _: shutil.copy("people.db", out), "gallery"),
    "a link to a gallery": (lambda out, _: out.symlink_to(Path("people.db").absolute()), "gallery"),
    "the user's page": (lambda out, _: out.write_text("<!doctype html><title>Mine</title>"), "exists"),
    "the user's settings": (lambda out, _: out.write_text('{"model": "mine"}'), "exists"),
    "a link to an input": (lambda out, given: out.symlink_to(given.absolute()), ""),
    "a read-only file": (lambda out, _: out.touch(0o400), "read-only"),
    "a folder": (lambda out, _: out.mkdir(), "folder"),
}


def snapshot():
    paths = [Path(folder, name) for folder, folders, files in os.walk(".") for name in folders + files]
    return {path: (path.lstat().st_ino, path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture(autouse=True)
def inputs(facekit, with_models, recogniser, att, portrait):
    shutil.copy(recogniser, "model.onnx")
    shutil.copy(portrait, "a.jpg")
    Path("a.mp4").touch()
    Path("att").symlink_to(att)
    Gallery("people.db").close()


@pytest.mark.parametrize(("command", "output"), OUTPUTS)
def test_what_is_in_the_way_is_refused_and_nothing_changes(facekit, command, output):
    out, given = Path(output), Path("a.jpg" if command.startswith("detect") else "model.onnx")
    out.parent.mkdir(parents=True, exist_ok=True)
    for obstacle, (place, word) in OBSTACLES.items():
        # That is how a model is calibrated in place.
        if obstacle == "a link to an input" and command.startswith("calibrate"):
            continue
        place(out, given)
        before = snapshot()
        facekit(*command.split()).refused(output, word)
        assert snapshot() == before, obstacle
        out.rmdir() if obstacle == "a folder" else out.unlink()


@pytest.mark.parametrize(
    "command",
    [
        "calibrate --model model.onnx --images att --out yunet.onnx",
        "export model.onnx --int8 --images att --out yunet.onnx",
        "prune model=model.onnx data.root=att out=yunet.onnx cut.refit=false recover.steps=0",
    ],
)
def test_the_detector_in_use_is_an_input_too(facekit, yunet, command, monkeypatch):
    monkeypatch.setenv("FACEKIT_DETECTOR", shutil.copy(yunet, "yunet.onnx"))
    before = snapshot()
    facekit(*command.split()).refused("yunet.onnx", "the input itself")
    assert snapshot() == before


def test_a_detector_can_be_imported_to_the_path_that_the_environment_names(facekit, shared, monkeypatch):
    monkeypatch.setenv("FACEKIT_DETECTOR", "new.onnx")
    source = shared / "data/models/face_detection_yunet_2023mar.onnx"
    assert [facekit("import", source, "--preset", "yunet", "--out", "new.onnx").status for _ in range(2)] == [0, 0]


def test_a_model_is_calibrated_through_a_link_unless_it_is_read_only(facekit):
    command = ("calibrate", "--model", "current.onnx", "--images", "att", "--aligned", "--far", "0.1")
    model = Path("model.onnx")
    Path("current.onnx").symlink_to(model)
    model.chmod(0o400)
    before = model.read_bytes()
    facekit(*command).refused("current.onnx", "read-only")
    model.chmod(0o640)
    assert model.read_bytes() == before and facekit(*command).status == 0
    assert Path("current.onnx").is_symlink() and model.read_bytes() != before and model.stat().st_mode & 0o777 == 0o640
