import pytest

from facekit import FacekitError
from facekit.evaluation.labelled import read_labelled


def test_a_group_is_one_however_it_is_typed(tmp_path):
    (tmp_path / "list.csv").write_text("photo,person,group\n1.jpg,a,north\n2.jpg,b,North.\n3.jpg,c,south\n")
    assert read_labelled(tmp_path / "list.csv")[1:] == (["a", "b", "c"], ["north", "north", "south"])


def test_groups_are_never_taken_for_people(tmp_path):
    (tmp_path / "list.csv").write_text("photo,group\n1.jpg,north\n2.jpg,south\n")
    with pytest.raises(FacekitError, match=r"list.csv: .* none of people"):
        read_labelled(tmp_path / "list.csv")
