"""The guides' commands, as written, outside the checkout: in CI from the wheel. Only the sizes are smaller."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from facekit.cli.parser import build_parser
from facekit.jobs.configuration import config_folder
from facekit.runtime.model_file import ModelFile

ROOT = Path(__file__).parents[1]
SMALLER = """
facekit() {
    case $1 in
        # The hub may be out of reach, so a team's catalogue stands in for it.
        train) set -- "$@" model=mobilefacenet trainer.max_epochs=1 ;;
        # So that the guide's `kill` reaches the server, and not this function.
        serve) exec facekit "$@" ;;
        prune) set -- "$@" recover.steps=2 calibration_images=8 cut.steps=1 \
            cut.trim=false batch_size=4 data.holdout=0.3 $MORE_FOR_PRUNE ;;
    esac
    command facekit "$@"
}
"""


@pytest.fixture
def follow(tmp_path, yunet, lfw):
    """Runs a guide in a folder that has the photos that the guides speak of."""
    folders = [x for x in sorted((lfw / "photos").iterdir()) if len(list(x.iterdir())) >= 3]
    for name, chosen in (("photos", folders[:16]), ("others", folders[16:26])):
        for photo in (file for folder in chosen for file in sorted(folder.iterdir())[:4]):
            (tmp_path / name / photo.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, tmp_path / name / photo.parent.name)
    variables = {"FACEKIT_DETECTOR": str(yunet), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if wheel := os.environ.get("FACEKIT_WHEEL"):
        variables["PYTHONPATH"] = wheel

    def run(guide, **more):
        with socket.create_server(("127.0.0.1", 0)) as free:
            text = (ROOT / "docs/guides" / guide).read_text().replace("8000", str(free.getsockname()[1]))
        for name, content in re.findall(r"`([\w./]+)`[^`]*:\n\n```(?:python|yaml)\n(.*?)```", text, re.DOTALL):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        script = SMALLER + "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
        environment = os.environ | variables | {"no_proxy": "127.0.0.1"} | more
        # Files, since a server that a failed guide leaves running would hold a pipe open.
        with (tmp_path / "out.log").open("w") as out, (tmp_path / "err.log").open("w") as err:
            shell = subprocess.Popen(
                ["bash", "-ec", script], cwd=tmp_path, env=environment, stdout=out, stderr=err, process_group=0
            )
        try:
            assert shell.wait() == 0, (tmp_path / "err.log").read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        return (tmp_path / "out.log").read_text()

    return run


def test_photos_to_gallery(follow, facekit, recogniser, portraits, yunet):
    facekit("zoo", "push", recogniser, "team")
    name, photos = next(iter(portraits.items()))
    shutil.copy(photos[0], "new.jpg")
    # The guide expects every photo to be usable for enrolling.
    for photo in facekit("prepare", "photos", "check", "--detector", yunet, "--json").json["rejects"]:
        os.remove(photo)
    said = follow("photos-to-gallery.md", FACEKIT_ZOO="team")
    assert name in said.split("new.jpg:")[1] and ModelFile.open("small.onnx").card.calibration.people == 10


def test_twice_as_fast(follow, shared, tmp_path):
    shutil.copy(shared / "data/models/mobilefacenet_casia.onnx", tmp_path / "theirs.onnx")
    (tmp_path / "photos").rename(tmp_path / "faces"), (tmp_path / "others").rename(tmp_path / "people")
    # With no time to recover, half the latency in floats would leave a model too poor for `calibrate` to accept.
    said = follow("twice-as-fast.md", MORE_FOR_PRUNE="budget.latency=0.62 calibration_images=40")
    assert "Accuracy was not measured" in said
    report = json.loads((tmp_path / "fast.report.json").read_text())
    assert report["child"]["bytes"] < 0.8 * report["parent"]["bytes"] and (tmp_path / "accuracy.html").exists()


def test_new_criterion(follow, tiny, att, tmp_path):
    shutil.copy(tiny, tmp_path / "model.onnx")
    (tmp_path / "crops").symlink_to(att)
    assert re.search(r"tiny +cut-0 +cut-1 +cut-2 +cut-3 +masked", follow("new-criterion.md"))
    assert len({file.read_bytes()[:-2000] for file in tmp_path.glob("sweep/*.onnx")}) == 5


def test_door(follow, recogniser, portraits, tmp_path):
    *known, (_, (visitor, portrait, _)) = portraits.items()
    shutil.rmtree(tmp_path / "photos")
    for name, photos in known:
        (tmp_path / "photos" / name).mkdir(parents=True)
        shutil.copy(photos[0], tmp_path / "photos" / name)
    shutil.copy(visitor, tmp_path / "visitor.jpg"), shutil.copy(portrait, tmp_path / "portrait.jpg")
    said = follow("door.md", FACEKIT_MODEL=str(recogniser))
    assert re.findall(r'"faces":\[{"name":([^,]*)', said) == ["null", '"Visitor"']
    assert said.endswith('{"removed":"Visitor"}')


def test_album(follow, recogniser, portraits, tmp_path):
    (tmp_path / "album").mkdir()
    (new, *first), *others = portraits.values()
    for photo in (*first, *(photos[0] for photos in others)):
        shutil.copy(photo, tmp_path / "album")
    shutil.copy(new, tmp_path / "new.jpg")
    said = follow("album.md", FACEKIT_MODEL=str(recogniser))
    assert "People: 4," in said and "Grandma" in said.split("new.jpg:")[1]


PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_names_only_what_exists(page):
    text = page.read_text()
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor
    for path in re.findall(r"\b(?:scripts|src|conf)/[\w/.]*\w", text):
        assert (ROOT / path).exists(), path
    for command in re.findall(r"(?:^|`)facekit ([a-z]+)(?= [^a-z]|[ `]\S*[`=.]|`)", text, re.MULTILINE):
        assert re.search(rf"\n    {command}\s", build_parser(None).format_help()), command
    for group, name in re.findall(r"(?<![.\w])(experiment|head|optimizer|pruning)=([a-z]\w+)", text):
        assert name == "spread" or (config_folder() / group / f"{name}.yaml").exists(), name
