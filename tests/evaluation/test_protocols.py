import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from facekit import FacekitError
from facekit.core.image import read_image
from facekit.evaluation.bin_file import read_bin
from facekit.evaluation.protocols import read_protocol

NAMES = ["Ann Lee", "Bo", "Cy"]
PAIRS = [(NAMES[i % 3], 1, NAMES[(i + i % 2) % 3], 2) for i in range(12)]


@pytest.fixture
def root(tmp_path):
    for name in NAMES:
        (tmp_path / name).mkdir()
        for number in (1, 2, 3):
            (tmp_path / name / f"{name}_000{number}.jpg").touch()
    return tmp_path


def lfw_text(separator):
    return "\n".join(separator.join(map(str, (a, i, j) if a == b else (a, i, b, j))) for a, i, b, j in PAIRS)


def list_text(separator, truths=("0", "1")):
    return "\n".join(
        separator.join([f"{a}/{a}_000{i}.jpg", f"{b}/{b}_000{j}.jpg", truths[a == b]]) for a, i, b, j in PAIRS
    )


@pytest.mark.parametrize(
    "text",
    [
        "2\t3\n" + lfw_text("\t"),
        "\ufeffMy pairs\r\n6\r\n\r\n" + lfw_text(" ").replace("\n", "\r\n"),
        lfw_text(","),
        list_text(" "),
        "a,b,same\n" + list_text(", ", ("FALSE", "TRUE")),
        "Pairs, March\nA;B;Same\n;;\n" + list_text(";", ("no", "Yes")).replace("/", "\\"),
    ],
)
def test_pair_files_as_people_save_them(root, text):
    (root / "pairs.txt").write_bytes(text.encode())
    protocol = read_protocol(root / "pairs.txt", None)
    assert [[Path(protocol.images[i]).parent.name for i in pair] for pair in protocol.pairs] == [
        [a, b] for a, _, b, _ in PAIRS
    ]
    assert protocol.same.tolist() == [a == b for a, _, b, _ in PAIRS]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lfw_text("\t") + "\nBo\t1\t9", "line 13: .*Bo_0009.jpg does not exist"),
        ("10\t300\n" + lfw_text("\t"), "promises 6000 pairs"),
        (list_text(",", ("0", "maybe")), "line 1: expected"),
        ("", "needs 10 pairs"),
    ],
)
def test_a_bad_pair_is_an_error_and_never_skipped(root, text, cause):
    (root / "pairs.txt").write_text(text)
    with pytest.raises(FacekitError, match=cause):
        read_protocol(root / "pairs.txt", root)


def test_a_folder_gives_balanced_true_pairs(root):
    protocol = read_protocol(None, root)
    assert protocol.same.mean() == 0.5 and len(protocol.same) == 18
    assert [protocol.people[a] == protocol.people[b] and a != b for a, b in protocol.pairs] == protocol.same.tolist()


def test_insightface_bin(shared):
    images, same = read_bin(shared / "data/formats/small_lfw.bin")
    assert (len(images), len(same), read_image(images[0]).shape) == (20, 10, (112, 112, 3))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("as_arrays", [False, True])
def test_bin_in_every_spelling(tmp_path, protocol, as_arrays):
    images, same = [b"\xff\xd8a", b"b", b"c", b"\x80"], [True, False]
    stored = (
        ([np.frombuffer(x, np.uint8).copy() for x in images], np.array(same)) if as_arrays else (images, [np.True_, 0])
    )
    (tmp_path / "set.bin").write_bytes(pickle.dumps(stored, protocol))
    assert read_bin(tmp_path / "set.bin") == (images, same)


def test_a_bin_that_names_code_does_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "set.bin").write_bytes(pickle.dumps(([Trap()], [])))
    with pytest.raises(FacekitError, match="names code"):
        read_bin(tmp_path / "set.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["CALFW", "CPLFW"])
def test_two_lines_a_pair_make_balanced_folds(shared, tmp_path, name):
    file = shared / f"data/formats/pairs_{name}.txt"
    photos = [word for word in file.read_text().split() if word.endswith(".jpg")]
    for photo in set(photos):
        (tmp_path / photo).touch()
    protocol = read_protocol(file, tmp_path)
    assert protocol.same.tolist() == ([True] * 300 + [False] * 300) * 10
    listed = np.reshape(photos, (2, 10, 300, 2)).transpose(1, 0, 2, 3).reshape(-1, 2)
    assert [[os.path.basename(protocol.images[x]) for x in pair] for pair in protocol.pairs] == listed.tolist()
    assert len(set(protocol.people)) == {"CALFW": 2996, "CPLFW": 2296}[name]


@pytest.mark.parametrize(("marks", "cause"), [("1 1 0 1", "line 4: .*the same mark"), ("1 1 0", "no partner")])
def test_a_lost_line_does_not_shift_the_pairs(root, marks, cause):
    (root / "pairs.txt").write_text("".join(f"Bo/Bo_0001.jpg {mark}\n" for mark in marks.split()))
    with pytest.raises(FacekitError, match=cause):
        read_protocol(root / "pairs.txt", root)
