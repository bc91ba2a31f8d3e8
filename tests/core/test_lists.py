import csv

import pytest

from facekit import FacekitError
from facekit.core.lists import check_list_target, write_list
from facekit.core.tables import read_list

NAMES = ["José", "Doe, Jane", 'the "one"', "a;b|c", "=1+1", "-2", "#3", "007", "two  spaces"]


@pytest.mark.parametrize("name", ["list.csv", "list.tsv", "list.txt"])
@pytest.mark.parametrize("folder", ["photos", "a;b, c|d"])
def test_a_list_is_read_back_as_it_was_written(tmp_path, name, folder):
    rows = [(str(tmp_path / folder / person / "1.JPG"), person) for person in NAMES]
    assert write_list(tmp_path / name, rows) == len(rows)
    assert list(zip(*read_list(tmp_path / name, "elsewhere"), strict=True)) == rows
    cells = csv.reader((tmp_path / name).read_text().splitlines(), delimiter="," if "csv" in name else "\t")
    assert not any(cell.startswith(("=", "-")) for row in cells for cell in row)
    check_list_target(tmp_path / name)


def test_a_name_that_would_not_be_read_back_is_left_out(tmp_path):
    rows = [(f"/photos/{name}", "A") for name in ("a.jpg", "two\nlines.jpg", "\udcff.jpg", "no-suffix")]
    assert write_list(tmp_path / "list.csv", rows) == 1
    assert read_list(tmp_path / "list.csv", "") == (["/photos/a.jpg"], ["A"])


def test_the_users_own_list_is_not_replaced(tmp_path):
    (tmp_path / "mine.csv").write_text("photo,person\na.jpg,A\n")
    with pytest.raises(FacekitError, match="exists"):
        check_list_target(tmp_path / "mine.csv")


@pytest.mark.parametrize("separator", ["\t", " ", ","])
def test_mxnet_s_list(tmp_path, separator):
    rows = [("7", "3.000000", "Ann Lee/1.jpg"), ("0", "3", "0.25", "b.jpg"), ("2", "10.000000", "c.jpg")]
    (tmp_path / "train.lst").write_text("".join(separator.join(row) + "\n" for row in rows))
    assert read_list(tmp_path / "train.lst", "") == (["Ann Lee/1.jpg", "b.jpg", "c.jpg"], ["3", "3", "10"])
    for label in ("0.5", ""):
        (tmp_path / "train.lst").write_text(f"0 1 a.jpg\n1 {label} b.jpg".replace(" ", separator))
        with pytest.raises(FacekitError, match=r"line 2: .*whole number"):
            read_list(tmp_path / "train.lst", "")


def test_a_list_that_im2rec_wrote(shared):
    photos, people = read_list(shared / "data/formats/im2rec_sample.lst", "")
    assert photos[0] == "Mercedes/mercedes/1.jpg" and people == ["4"] * 12
