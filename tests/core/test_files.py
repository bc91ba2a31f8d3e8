import os
import stat
from pathlib import Path

import pytest

from facekit import FacekitError
from facekit.core.files import MODEL, PROFILE, atomic_path, check_output, claim_folder, write_bytes


@pytest.fixture(autouse=True)
def in_a_folder_with_the_usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("name", ["in/m.onnx", "in/../in/m.onnx", "soft.onnx", "hard.onnx", "linked/m.onnx"])
def test_an_input_is_refused_under_each_of_its_names(name):
    write_bytes("in/m.onnx", b"\x08\x0a\x12")
    os.symlink("in/m.onnx", "soft.onnx")
    os.link("in/m.onnx", "hard.onnx")
    os.symlink("in", "linked")
    check_output(name, MODEL, None, "sface")
    with pytest.raises(FacekitError, match="the input itself"):
        check_output(name, MODEL, None, "in/m.onnx")


def test_what_is_not_a_plain_file_is_never_replaced():
    os.mkfifo("pipe")
    os.mkdir("folder")
    os.symlink("loop", "loop")
    Path("empty").touch()
    check_output("empty", PROFILE)
    for name, cause in {"pipe": "pipe", "folder": "folder", "loop": "links", "empty/below": "cannot write"}.items():
        with pytest.raises(FacekitError, match=f"{name}: .*{cause}"):
            check_output(name, PROFILE)
        with pytest.raises(FacekitError, match=f"{name}: .*{cause}"):
            write_bytes(name, b"new")


def test_a_write_goes_through_a_link_even_a_dangling_one():
    os.symlink("store/v1", "current")
    for content in (b"first", b"second"):
        write_bytes("current", content)
        assert (os.readlink("current"), Path("store/v1").read_bytes()) == ("store/v1", content)


@pytest.mark.parametrize(
    ("before", "private", "after"),
    [(0o600, False, 0o600), (0o664, False, 0o664), (0o644, True, 0o600), (0o640, True, 0o640)],
)
def test_a_rewritten_file_keeps_a_chosen_mode(before, private, after):
    Path("file").touch()
    os.chmod("file", before)
    with atomic_path("file", private=private) as temporary:
        assert mode(temporary) == 0o600
    assert mode("file") == after


def test_a_read_only_file_stays_as_it_is():
    write_bytes("file", b"old")
    os.chmod("file", 0o400)
    with pytest.raises(FacekitError, match="file: is read-only"):
        write_bytes("file", b"new")
    assert (Path("file").read_bytes(), mode("file")) == (b"old", 0o400)


def test_private_files_get_private_folders_and_the_users_folders_stay():
    write_bytes("open/model", b"")
    write_bytes("open/new/deeper/face", b"", private=True)
    paths = ("open", "open/model", "open/new", "open/new/deeper", "open/new/deeper/face")
    assert [mode(path) for path in paths] == [0o755, 0o644, 0o700, 0o700, 0o600]
    os.mkdir("crops")
    claim_folder(Path("crops"), ".marker", b"", "prepare")
    assert mode("crops") == 0o700
