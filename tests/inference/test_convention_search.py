"""`facekit import` never makes a silently worse model of one that wants other pixels."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from facekit.core.image import encode_image, read_image
from facekit.runtime.constants import add_constant
from facekit.runtime.conventions import IMAGENET, SIGNED, UNIT, Convention
from facekit.runtime.model_file import ModelFile


def wanting(wanted, source):
    """Write theirs.onnx, which gives the embeddings of `source` for pixels of another convention."""
    file = ModelFile.open(source)
    model, own = file.parse(), Convention.of(file.card).in_order(wanted.colour)
    del model.metadata_props[:]
    gain = np.ones((3, 1, 1)) * np.reshape(np.divide(wanted.std, own.std), (-1, 1, 1))
    shift = np.ones(3) * np.subtract(wanted.mean, own.mean) / own.std
    mixing = np.diag(gain.ravel())[:, :, None, None]
    order = slice(None, None, 1 if wanted.colour == file.card.colour else -1)
    # As a convolution, so that the graph does not give the scaling away.
    names = [add_constant(model.graph, name, np.float32(x[order])) for name, x in (("mix", mixing), ("shift", shift))]
    model.graph.node.insert(0, helper.make_node("Conv", ["pixels", *names], [model.graph.input[0].name]))
    model.graph.input[0].name = "pixels"
    onnx.save(model, "theirs.onnx")


@pytest.fixture
def run(facekit, lfw):
    """With ten crops in a flat folder, and ten photos in person folders, of people that no pair has."""
    names = list({name.split("/")[0]: name for name in (lfw / "unpaired.txt").read_text().split()}.values())
    Path("crops").mkdir()
    for name in names[::100][:10]:
        shutil.copy(lfw / "crops" / name, "crops")
    for folder in sorted((lfw / "photos").iterdir())[::80][:10]:
        Path("photos", folder.name).mkdir(parents=True)
        shutil.copy(min(folder.iterdir()), Path("photos", folder.name))
    return lambda *options: facekit("import", "theirs.onnx", "--out", "ours.onnx", *options)


def imported():
    return Convention.of(ModelFile.open("ours.onnx").card)


@pytest.mark.parametrize(("model", "wanted"), [("edgeface", IMAGENET), ("uncalibrated", UNIT.reversed())])
def test_it_finds_the_convention_on_crops(run, request, model, wanted):
    wanting(wanted, request.getfixturevalue(model))
    assert f"`{wanted}`, as found on 10 faces" in run("--images", "crops").out and imported() == wanted


def test_it_refuses_a_wrong_preset_on_photos_and_names_the_right_numbers(run, edgeface, yunet):
    wanting(SIGNED.reversed(), edgeface)
    Path("photos/broken.jpg").write_text("not a photo")
    run("--preset", "arcface", "--images", "photos", "--detector", yunet).refused("clearly better", SIGNED.reversed())
    assert not Path("ours.onnx").exists()


def test_it_accepts_a_right_preset(run, edgeface):
    wanting(SIGNED, edgeface)
    assert "no usual convention is clearly better" in run("--preset", "arcface", "--images", "crops").out
    assert "not been checked" in run("--preset", "arcface").out and imported() == SIGNED


@pytest.mark.parametrize(("wanted", "preset"), [(UNIT, "arcface"), (SIGNED, "sface")])
def test_a_grossly_wrong_preset_is_refused_even_with_no_photos(run, edgeface, wanted, preset):
    wanting(wanted, edgeface)
    run("--preset", preset).refused("does not work", "--images")


def test_it_says_when_it_cannot_tell(run, edgeface):
    wanting(SIGNED, edgeface)
    Path("few").mkdir()
    face = read_image(min(Path("crops").iterdir()))
    for index in range(4):
        Path(f"few/{index}.png").write_bytes(encode_image(np.roll(face, index, 1), "a.png"))
        if index == 0:
            run("--images", "few").refused("few", "1 usable")
    run("--images", "few").refused("cannot tell", "--mean")
    assert "could not be checked" in run("--images", "few", "--preset", "arcface").out
    run("--images", "nowhere").refused("nowhere")
