"""`prepare` again: the crops match the photos, and only what it wrote is ever deleted."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from facekit import FacekitError, Pipeline
from facekit.core.folders import walk
from facekit.inference import cropping
from facekit.jobs.prepare import prepare


@pytest.fixture(scope="module")
def finder(yunet):
    return Pipeline(detector=yunet, threads=1)


@pytest.fixture(autouse=True)
def photos(lfw, tmp_path, monkeypatch):
    """Two photos each of two people. As bitmaps of one date, they differ in nothing but their content."""
    monkeypatch.chdir(tmp_path)
    originals = iter(sorted(lfw.glob("photos/Ab*/*.jpg")))
    for name in ("ann/1.bmp", "ann/2.bmp", "bob/1.bmp", "bob/2.bmp"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(next(originals)).crop((45, 35, 205, 215)).save(f"photos/{name}")
        os.utime(f"photos/{name}", (1e9, 1e9))


def contents(folder):
    return {os.path.relpath(file, folder): Path(file).read_bytes() for file in walk(folder)}


def swap_people():
    for old, new in (("ann", "other"), ("bob", "ann"), ("other", "bob")):
        os.rename(f"photos/{old}", f"photos/{new}")


CHANGES = {
    "a person deleted": lambda: shutil.rmtree("photos/bob"),
    "a photo moved": lambda: os.rename("photos/ann/1.bmp", "photos/bob/3.bmp"),
    "replaced by an older file": lambda: shutil.copy2("photos/bob/1.bmp", "photos/ann/1.bmp"),
    "replaced by no face": lambda: Image.new("RGB", (99, 99)).save("photos/ann/1.bmp"),
    "folders swapped": swap_people,
    "a crop emptied by a power cut": lambda: Path("crops/ann/1.bmp.jpg").write_bytes(b""),
}


@pytest.mark.parametrize("journal", [True, False], ids=["today", "from version 0.1"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_crops_match_the_photos(finder, change, journal):
    assert prepare(finder, "photos", "crops") == (4, {})
    if not journal:
        os.unlink("crops/.facekit-crops.jsonl")
    CHANGES[change]()
    assert prepare(finder, "photos", "crops") == prepare(finder, "photos", "fresh")
    assert contents("crops") == contents("fresh")
    assert sorted(x.name for x in Path("crops").glob("[!.]*")) == sorted(os.listdir("photos"))


def test_files_that_it_did_not_write_stay(finder):
    prepare(finder, "photos", "crops")
    shutil.copy("crops/ann/1.bmp.jpg", "crops/bob/copied.jpg")
    for name in ("notes.txt", "bob/1.bmp.jpg", "ann/3.bmp.jpg"):
        Path("crops", name).write_text("mine")
    os.symlink(os.path.abspath("photos/ann/2.bmp"), "crops/ann/4.bmp.jpg")
    for number in (3, 4):
        shutil.copy("photos/ann/1.bmp", f"photos/ann/{number}.bmp")
    shutil.rmtree("photos/bob")
    expected = contents("crops")
    del expected["bob/2.bmp.jpg"]
    count, rejects = prepare(finder, "photos", "crops")
    assert (count, list(rejects)) == (2, ["photos/ann/3.bmp", "photos/ann/4.bmp"])
    assert contents("crops") == expected


def test_without_a_journal_nothing_is_deleted_on_a_guess(finder):
    prepare(finder, "photos", "crops")
    os.unlink("crops/.facekit-crops.jsonl")
    Image.new("RGB", (112, 112)).save("crops/bob/mine.jpg")
    shutil.rmtree("photos/bob")
    before = contents("crops")
    prepare(finder, "photos", "crops")
    with zipfile.ZipFile(*Path("crops").glob(".set-aside-*.zip")) as archive:
        assert archive.namelist() == ["bob/1.bmp.jpg", "bob/2.bmp.jpg"]
        assert contents("crops") | {name: archive.read(name) for name in archive.namelist()} == before


def test_two_folders_may_fill_one_and_a_moved_folder_is_followed(finder):
    os.renames("photos/bob", "more/bob")
    prepare(finder, "photos", "crops")
    prepare(finder, "more", "crops")
    os.rename("photos", "moved")
    shutil.rmtree("more")
    os.unlink("moved/ann/1.bmp")
    prepare(finder, "moved", "crops")
    assert list(contents("crops")) == ["ann/2.bmp.jpg", "bob/1.bmp.jpg", "bob/2.bmp.jpg"]


def test_crops_of_an_interrupted_run_are_accounted_for(finder, monkeypatch):
    write = cropping.write_bytes

    def write_and_stop(path, *given, **named):
        write(path, *given, **named)
        path.with_name(f".{'a' * 32}.jpg").write_text("half a crop")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cropping, "write_bytes", write_and_stop)
        prepare(finder, "photos", "crops")
    shutil.rmtree("photos/ann")
    assert prepare(finder, "photos", "crops") == (2, {}) and not os.path.exists("crops/ann")


def test_a_run_that_cannot_start_removes_nothing(finder):
    prepare(finder, "photos", "crops")
    before = contents("crops")
    shutil.rmtree("photos/bob")
    with pytest.raises(FacekitError, match=r"absent\.onnx"):
        prepare(Pipeline(detector="absent.onnx"), "photos", "crops")
    # As when a drive is not mounted.
    shutil.rmtree("photos/ann")
    with pytest.raises(FacekitError, match="holds no photos"):
        prepare(finder, "photos", "crops")
    assert contents("crops") == before


def test_two_photos_never_share_a_crop(finder):
    shutil.copy("photos/bob/1.bmp", "photos/ann/1.bmp.jpg")
    count, rejects = prepare(finder, "photos", "crops")
    assert count == len(contents("crops")) == 4 and "same name" in rejects["photos/ann/1.bmp.jpg"]
