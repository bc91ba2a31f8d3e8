import numpy as np
import pytest

from facekit import FacekitError
from facekit.core.scenes import read_scenes

WIDER = "a/one 1.jpg\n2\n10 20 30 40 0 0 0 0 0 0 \n1 2 3 4 2 0 0 1 0 0 \na/none.jpg\n0\n0 0 0 0 0 0 0 0 0 0 \n"
POINTS = "15 30 0.0 35 30 0.0 25 40 1.0 18 50 0.0 32 50 0.0"
RETINAFACE = f"# a/one 1.jpg\n10 20 30 40 {POINTS} 0.82\n1 2 3 4 {'-1.0 ' * 15}0.1\n# a/none.jpg\n"
SCRFD = f"# a/one 1.jpg 1024 768\n10 20 40 60 {POINTS}\n1 2 4 6 1\n# a/none.jpg 10 10\n"
SAVED = {
    "clean": str,
    "windows": lambda text: "\ufeff" + text.replace("a/", "a\\").replace("\n", "\r\n\r\n"),
    "spreadsheet": lambda text: (
        "My labels,,\n" + text.replace(" ", ",").replace("one,", "one ").replace("#,", "# ").replace("\n", ",,\n")
    ),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("text", [WIDER, RETINAFACE, SCRFD], ids=["wider", "retinaface", "scrfd"])
def test_every_format_gives_the_same_faces(tmp_path, text, saved):
    (tmp_path / "labels.txt").write_bytes(SAVED[saved](text).encode())
    one, none = read_scenes(tmp_path / "labels.txt")
    assert one.path == str(tmp_path / "a/one 1.jpg") and none.boxes.shape == (0, 4)
    assert one.boxes.tolist() == [[10, 20, 40, 60], [1, 2, 4, 6]] and one.counts.tolist() == [True, text is RETINAFACE]
    assert np.isnan(one.landmarks[1]).all()
    assert text is WIDER or one.landmarks[0].tolist() == [15, 30, 35, 30, 25, 40, 18, 50, 32, 50]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (WIDER[:39], "line 1: .* should have 2 faces, but has 1"),
        (WIDER[:12], "line 1: .*cut short"),
        (WIDER.replace("30 40 0", "30 40"), "line 3: .*found 9"),
        (WIDER.replace("30", "thirty"), "line 3: .*thirty"),
        (WIDER.replace("30", "nan"), "line 3: .*out of range"),
        ("1 2 3 4\n", "line 1"),
        ("", "names no photos"),
    ],
)
def test_a_bad_line_is_named(tmp_path, text, words):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(FacekitError, match=words):
        read_scenes(tmp_path / "labels.txt")


def test_wider_s_text_and_matlab_files_agree(wider):
    text = read_scenes(wider / "wider_face_val_bbx_gt.txt")
    matlab = {scene.path: scene for scene in read_scenes(wider / "wider_easy_val.mat")}
    assert len(text) == 66 and sum(len(scene.boxes) for scene in text) == 1122
    assert all(
        np.array_equal(x.boxes, matlab[x.path].boxes) and (x.counts == matlab[x.path].counts).all() for x in text
    )
