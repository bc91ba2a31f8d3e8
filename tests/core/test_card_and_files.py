from dataclasses import replace

import pytest

from facekit import FacekitError
from facekit.core.card import Calibration, ModelCard
from facekit.core.files import atomic_path
from facekit.core.folders import find_files
from facekit.core.tables import read_list

CALIBRATION = Calibration(0.001, {"0.1": 0.1, "0.01": 0.2, "0.001": 0.3}, 40, 5000)
VERSION_1 = (
    '{"name": "m", "task": "recognition", "family": null, "input_size": [112, 96], "colour": "BGR",'
    ' "mean": 0, "std": 1,'
    ' "alignment": "five_point", "quantised": false, "calibration": {"far": 0.001, "thresholds": {"0.1": 0.1,'
    ' "0.01": 0.2,'
    ' "0.001": 0.3}, "people": 40, "impostor_pairs": 5000}, "licence": "MIT", "training_data": "ours", "parent": "p",'
    ' "published_threshold": 0.4, "min_score": null, "format_version": 1}'
)


def test_a_version_1_card_opens_whole():
    card = ModelCard.from_json(VERSION_1, "file")
    assert (card.crop_size, card.calibration, card.parent) == ((112, 96), CALIBRATION, "p")
    assert replace(card, format_version=1) == ModelCard(
        "m",
        "recognition",
        None,
        (112, 96),
        "BGR",
        0,
        1,
        "five_point",
        False,
        CALIBRATION,
        0.4,
        None,
        "MIT",
        "ours",
        "p",
        format_version=1,
    )
    assert ModelCard.from_json(card.to_json(), "file") == card


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('_version": 1', '_version": 99', "upgrade"),
        ("BGR", "XYZ", "colour"),
        ("0.3}", "NaN}", "out of range"),
        ("{", "[", "damaged"),
        ("[112, 96]", "[112]", "damaged"),
    ],
)
def test_a_bad_card_is_refused(old, new, cause):
    with pytest.raises(FacekitError, match=f"file: .*{cause}"):
        ModelCard.from_json(VERSION_1.replace(old, new), "file")


def test_thresholds_are_interpolated_then_extrapolated():
    assert CALIBRATION.threshold_at(0.01) == (pytest.approx(0.2), False)
    assert CALIBRATION.threshold_at(10**-2.5) == (pytest.approx(0.25, abs=0.002), False)
    assert CALIBRATION.threshold_at(1e-5) == (pytest.approx(0.477, abs=0.001), True)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "model").write_text("old")
    with pytest.raises(FacekitError, match="No space"), atomic_path(tmp_path / "model") as temporary:
        temporary.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model", "old")]


def test_folders_are_searched_past_clutter_and_circles(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a/2.JPG", "a/1.png", "a/._1.png", "a/Thumbs.db", ".DS_Store"):
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_files([tmp_path]) == [str(tmp_path / "a/1.png"), str(tmp_path / "a/2.JPG")]


@pytest.mark.parametrize(
    "text",
    [
        "Ann Lee/1.jpg Ann Lee\nbo/2.PNG 7\n",
        "\ufeffAnn Lee/1.jpg,Ann Lee\r\n\r\nbo/2.PNG,7",
        "Our people\n\npath;person\nAnn Lee\\1.jpg;Ann Lee\n;\nbo\\2.PNG;7\n",
        "Note,Person,Photo\nchecked,Ann Lee,Ann Lee/1.jpg\n,7,bo/2.PNG\n",
        'person\tfile\n"Ann Lee"\t"Ann Lee/1.jpg"\n7\tbo/2.PNG\t\t\n',
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "list").write_bytes(text.encode())
    assert read_list(tmp_path / "list", "r") == (["r/Ann Lee/1.jpg", "r/bo/2.PNG"], ["Ann Lee", "7"])


def test_an_ambiguous_list_names_the_line(tmp_path):
    (tmp_path / "list").write_text("a.jpg,1\nb.jpg,Lee,Ann\n")
    with pytest.raises(FacekitError, match="line 2"):
        read_list(tmp_path / "list", ".")


def test_a_listed_name_is_found_in_either_spelling_of_its_accent(tmp_path):
    (tmp_path / "Zo\u00eb.jpg").touch()
    (tmp_path / "list").write_bytes("Zoe\u0308.jpg,Zoe\u0308".encode())
    assert read_list(tmp_path / "list", tmp_path) == ([str(tmp_path / "Zo\u00eb.jpg")], ["Zo\u00eb"])
