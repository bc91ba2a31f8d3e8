import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageFilter

from facekit.core.tables import read_list
from facekit.data.photo_set import PhotoSet


@pytest.fixture
def album(portraits, tmp_path):
    """The portraits in one folder, and who is in each."""
    (tmp_path / "album").mkdir()
    return {
        f"album/{Path(shutil.copy(photo, tmp_path / 'album')).name}": name
        for name, photos in portraits.items()
        for photo in photos
    }


def test_an_album_is_sorted_listed_and_shown(facekit, album, portraits, edgeface, yunet, tmp_path):
    first, second, *_ = (Image.open(photos[0]) for photos in portraits.values())
    (both := Image.new("RGB", (500, 250))).paste(first), both.paste(second, (250, 0))
    both.save("album/<b>both.png")
    first.filter(ImageFilter.GaussianBlur(5)).save("album/blurred.png")
    Image.new("RGB", (99, 99)).save("album/wall.png")
    Path("album/broken.jpg").write_bytes(b"")
    Path("album/film.mp4").write_bytes(b"")
    models = ("--model", edgeface, "--detector", yunet)

    done = facekit("cluster", "album", *models, "--json", "--out", "people.csv", "--report", "people.html")
    assert done.status == 2 and done.err.count("\n") == 1 and "broken.jpg" in done.err
    assert {tuple(face) for line in done.lines for face in line["faces"]} == {("box", "cluster")}
    found = {line["path"]: [face["cluster"] for face in line["faces"]] for line in done.lines}
    assert sorted(x for x, _ in {(*found[path], name) for path, name in album.items()}) == [0, 1, 2, 3]
    assert [sorted(found[f"album/{name}.png"]) for name in ("<b>both", "blurred", "wall")] == [[0, 1], [None], []]

    # The photo of two has no one subject, so it is in no list.
    listed = dict(zip(*read_list("people.csv", "."), strict=True))
    assert listed == {str(tmp_path / path): f"person-{found[path][0]}" for path in album}
    assert len(PhotoSet.find("album", "people.csv").names) == 4
    assert facekit("enroll", "people.db", "people.csv", *models).status == 0
    assert facekit("gallery", "list", "people.db", "--json").json == {f"person-{x}": 3 for x in range(4)}
    page = Path("people.html").read_text()
    assert page.count("<img") == 15 and "person-0: 4 faces" in page and "<b>" not in page
    assert Path("people.html").stat().st_mode & 0o077 == Path("people.csv").stat().st_mode & 0o077 == 0


def test_aligned_crops_of_one_person(facekit, lfw, recogniser):
    crops = sorted((lfw / "crops/Colin_Powell").iterdir())[:12]
    said = facekit("cluster", *crops, crops[0], "--aligned", "--model", recogniser).out
    assert "People: 1," in said and "person-0: 12 faces" in said


def test_no_faces_and_bad_outputs(facekit, with_models):
    Image.new("RGB", (99, 99)).save("wall.png")
    for _ in range(2):
        assert "People: 0," in facekit("cluster", "wall.png", "--out", "a.csv", "--report", "a.html").out
    facekit("cluster", "wall.png", "--report", "wall.png").refused("input itself")
    facekit("cluster", "wall.png", "--out", "a.html").refused("a.html", "exists")
    facekit("cluster", "wall.png", "--out", "b.csv", "--report", "b.csv").refused("both")
    facekit("cluster", "wall.png", "--out", "b.xlsx").refused(".csv")
    facekit("cluster", "film.mp4").refused("film.mp4", "video")
    facekit("cluster", "missing").refused("missing")
