"""The real client against a hub on loopback."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from facekit import FacekitError, Gallery, Pipeline
from facekit.network import Network
from facekit.runtime.model_file import ModelFile
from facekit.runtime.naming import is_at_hand
from facekit.zoo.catalogue import DEFAULTS, built_in
from facekit.zoo.entry import parse_catalogue

YUNET = built_in()["yunet"]


def test_the_default_detector_downloads_once_and_then_needs_no_request(user, hub, portrait, tmp_path):
    assert len(user("detect", portrait, "--json").json["faces"]) == 1 and YUNET.revision in hub.requests[0]
    hub.requests.clear()
    assert user("detect", portrait).status == 0
    # The hub's own cache serves too.
    shutil.rmtree(tmp_path / "cache")
    assert user("zoo", "pull", "yunet", "--json", HF_HUB_OFFLINE=1).json["licence"] == "MIT" and not hub.requests


@pytest.mark.parametrize("how", ["offline", "no hub"])
def test_with_no_hub_the_message_says_which_file_to_put_where(user, hub, shared, tmp_path, how):
    cut_off = {"HF_HUB_OFFLINE": 1} if how == "offline" else {}
    if how == "no hub":
        hub.shutdown(), hub.server_close()
    place = tmp_path / "cache/zoo/yunet.onnx"
    user("zoo", "pull", "yunet", **cut_off).refused(YUNET.file, YUNET.sha256, place)
    place.parent.mkdir(parents=True)
    place.write_text("something else")
    user("zoo", "pull", "yunet", **cut_off).refused(place, "is not the file")
    shutil.copy(shared / "data/models" / YUNET.file, place)
    assert user("zoo", "pull", "yunet", **cut_off).status == 0 and not hub.requests


@pytest.mark.parametrize("fault", ["half", "html", "flipped"])
def test_a_bad_download_is_rejected_and_the_next_call_recovers(user, hub, tmp_path, fault):
    hub.fault = fault
    user("zoo", "pull", "yunet").refused(YUNET.file)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size > 50_000]
    hub.fault = None
    assert user("zoo", "pull", "yunet").status == 0


def test_two_processes_at_once(user, tmp_path):
    with ThreadPoolExecutor() as pool:
        assert [
            x.status for x in pool.map(lambda out: user("zoo", "pull", "yunet", "--out", out), ["a.onnx", "b.onnx"])
        ] == [0, 0]
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_a_model_goes_to_the_hub_and_comes_back(user, hub, recogniser, portrait, tmp_path):
    ModelFile.open(recogniser).with_card(name="<script>", licence="a|b`c").save(tmp_path / "odd.onnx")
    assert user("zoo", "push", "odd.onnx", "hf:team/faces").status == 0 and hub.private == {"team/faces": True}
    page = hub.files["team/faces", "README.md"].decode()
    assert "# `<script>`" in page and "`a\\|b c`" in page and "CASIA" in page
    assert user("verify", portrait, portrait, "--model", "hf:team/faces").status == 0
    user("zoo", "push", recogniser, "hf:team/faces").refused("--replace")
    assert user("zoo", "push", recogniser, "hf:team/faces", "--replace").status == 0
    assert user("zoo", "info", "hf:team/faces", "--json").json["name"] == "<script>"
    assert user("zoo", "pull", "hf:team/faces", "--json").json["name"] == "mobilefacenet"
    hub.private["team/open"] = False
    user("zoo", "push", recogniser, "hf:team/open").refused("--public")
    user("zoo", "pull", "hf:team/open").refused("team/open", "404")
    hub.files["team/damaged", "model.onnx"], hub.fault = recogniser.read_bytes(), "flipped"
    user("zoo", "pull", "hf:team/damaged").refused("hash")


def test_a_download_through_xet_is_kept_and_checked(user, hub, yunet, tmp_path):
    from hf_xet import hash_files

    file = ("team/finder", "model.onnx")
    hub.files[file], hub.xet_hashes[file] = yunet.read_bytes(), hash_files([str(yunet)])[0].hash
    done = user("zoo", "pull", "hf:team/finder")
    assert done.status == 0, (done, hub.requests)
    (stored,) = tmp_path.glob(f"hf/hub/blobs/*/{hub.xet_hashes[file]}")
    stored.chmod(0o600)
    stored.write_bytes(hub.files[file][::-1])
    hub.requests.clear()
    user("zoo", "info", "hf:team/finder").refused("hash")
    assert not hub.requests and not stored.exists()
    assert user("zoo", "info", "hf:team/finder").status == 0


def test_a_download_is_checked_without_symlinks_too(user, hub, yunet):
    copies = {"HF_HUB_DISABLE_SYMLINKS": 1, "HF_HUB_DISABLE_SYMLINKS_WARNING": 1}
    hub.files["team/finder", "model.onnx"], hub.fault = yunet.read_bytes(), "flipped"
    user("zoo", "pull", "hf:team/finder", **copies).refused("hash")
    hub.fault = None
    assert user("zoo", "pull", "hf:team/finder", **copies).status == 0
    hub.requests.clear()
    assert user("zoo", "info", "hf:team/finder", **copies).status == 0 and not hub.requests


def test_a_model_is_at_hand_only_if_it_needs_no_request(hub, shared, tmp_path, monkeypatch):
    monkeypatch.setenv("FACEKIT_CACHE", str(tmp_path))
    monkeypatch.setenv("FACEKIT_ZOO", f"{hub.url}/team")
    assert is_at_hand("a.onnx") and not any(map(is_at_hand, ["yunet", "theirs", "hf:team/faces"]))
    (tmp_path / "zoo").mkdir()
    shutil.copy(shared / "data/models" / YUNET.file, tmp_path / "zoo/yunet.onnx")
    assert is_at_hand("yunet") and ModelFile.open("yunet")
    shutil.rmtree(tmp_path / "zoo")
    assert is_at_hand("yunet") and not hub.requests


def test_a_team_s_catalogue_at_a_url(user, hub, facekit, recogniser, tmp_path):
    assert facekit("zoo", "push", recogniser, "team", "--name", "ours").status == 0
    hub.pages = {str(x.relative_to(tmp_path)): x.read_bytes() for x in tmp_path.glob("team/**/*") if x.is_file()}
    zoo = {"FACEKIT_ZOO": f"{hub.url}/team"}
    assert user("zoo", "pull", "ours", "--json", **zoo).json["name"] == "mobilefacenet"
    assert hub.credentials == [None, None]
    hub.requests.clear()
    assert user("export", "ours", "--out", "copy.onnx", **zoo).status == 0 and not hub.requests
    hub.pages.clear()
    assert "ours" in user("zoo", "list", **zoo).out


@pytest.fixture
def team(shared, tmp_path, monkeypatch):
    """Another project's file, listed as the built-in ones are."""
    file = shutil.copy(shared / "data/models/mobilefacenet_casia.onnx", tmp_path / "theirs.bin")
    entry = {"task": "recognition", "file": file.name, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
    entry |= {"preset": "arcface", "licence": "research", "commercial": False, "published_threshold": 0.4}
    (tmp_path / "catalogue.json").write_text(
        json.dumps({"format_version": 1, "models": dict.fromkeys(["theirs", "yunet"], entry)})
    )
    monkeypatch.setenv("FACEKIT_ZOO", str(tmp_path))


def test_a_name_serves_wherever_a_model_does(team, facekit, att, portraits, yunet, tmp_path):
    (a, b, _), (stranger, *_) = list(portraits.values())[:2]
    pipeline = Pipeline("theirs", yunet)
    assert pipeline.verify(a, b).threshold == 0.4 and pipeline.verify(a, b) and not pipeline.verify(a, stranger)
    gallery = Gallery(tmp_path / "people.db", pipeline)
    gallery.enroll("a", a)
    with pytest.raises(FacekitError, match=r"known false-accept rate.*--out"):
        gallery.identify(b)
    calibrate = ["calibrate", "--model", "theirs", "--images", att, "--aligned"]
    facekit(*calibrate).refused("--out")
    assert facekit(*calibrate, "--out", "mine.onnx").status == 0
    assert Gallery(tmp_path / "people.db", Pipeline("mine.onnx", yunet)).identify(a)[0][1].name == "a"
    parent = Network.load("theirs")
    card = parent.child(parent.module, "pruned").card
    assert (card.licence, card.parent, card.published_threshold) == ("research", "theirs", None)


def test_the_list_marks_terms_and_a_team_cannot_take_our_names(team, facekit):
    listed = {entry["name"]: entry for entry in facekit("zoo", "list", "--json").json}
    assert listed["yunet"]["sha256"] == YUNET.sha256 and "theirs" in listed
    assert all(listed[name]["commercial"] for name in DEFAULTS.values())
    assert [line.split()[0] for line in facekit("zoo", "list").out.splitlines() if " NO " in line] == [
        "insightface-r50",
        "scrfd-10g",
        "theirs",
    ]
    assert "Apache-2.0" in facekit("zoo", "info", "sface").out
    facekit("bench", "--model", "sfase").refused("sfase", "sface")


def test_the_catalogue_has_the_published_pins(shared):
    published = (shared / "formats.md").read_text()
    entries = dict(built_in())
    small = entries.pop("sface-int8bq")
    assert all(x in published for entry in entries.values() for x in (entry.repo, entry.revision, entry.sha256))
    assert small.sha256 == hashlib.sha256((shared / "data/models" / small.file).read_bytes()).hexdigest()


def test_a_folder_takes_several_models_and_loses_none(facekit, recogniser, uncalibrated, yunet, monkeypatch):
    for model in (recogniser, recogniser):
        assert facekit("zoo", "push", model, "team").status == 0
    assert facekit("zoo", "push", yunet, "team", "--name", "finder").status == 0
    facekit("zoo", "push", uncalibrated, "team", "--name", "mobilefacenet").refused("--replace")
    facekit("zoo", "push", yunet, "team", "--name", "../up").refused("../up")
    Path("team/notes").mkdir()
    Path("team/notes/README.md").write_text("Our own notes")
    facekit("zoo", "push", yunet, "team", "--name", "notes").refused("README.md")
    monkeypatch.setenv("FACEKIT_ZOO", "team")
    assert [ModelFile.open(name).content for name in ("mobilefacenet", "finder")] == [
        x.read_bytes() for x in (recogniser, yunet)
    ]


@pytest.mark.parametrize("file", ["../secret", "/etc/passwd", "a/../../b", "C:\\b"])
def test_a_catalogue_names_no_file_outside_its_folder(file):
    entry = {"task": "detection", "file": file, "sha256": "0" * 64}
    with pytest.raises(FacekitError, match="inside"):
        parse_catalogue(json.dumps({"format_version": 1, "models": {"x": entry}}).encode(), "here")


def test_a_catalogue_s_values_have_their_types():
    def read(**changes):
        entry = {"task": " Detection", "file": "a.onnx", "sha256": "A" * 64} | changes
        return parse_catalogue(json.dumps({"format_version": 1, "models": {"x": entry}}).encode(), "here")["x"]

    assert (read().task, read().sha256) == ("detection", "a" * 64)
    with pytest.raises(FacekitError, match="commercial cannot be 'false'"):
        read(commercial="false")


def test_a_real_timm_model_downloads_from_the_real_hub(tmp_path):
    from facekit.zoo import hub

    content = hub.read_file("timm/resnet18.a1_in1k", "model.safetensors", None, refresh=True)
    assert b"layer4.1.conv2.weight" in content[:20_000] and len(content) > 40_000_000


def test_the_watch_on_connections_that_all_commands_run_under_can_fail(facekit, hub, monkeypatch):
    monkeypatch.setenv("FACEKIT_ZOO", f"{hub.url}/team")
    with pytest.raises(AssertionError, match="reached for"):
        facekit("zoo", "list")
