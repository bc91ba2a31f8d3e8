import shutil
import sqlite3

import cv2
import numpy as np
import pytest

from facekit import FacekitError, Gallery, Pipeline
from facekit.core.image import read_image
from facekit.gallery import index


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


@pytest.fixture
def gallery(tmp_path, pipeline):
    with Gallery(tmp_path / "people.db", pipeline) as opened:
        yield opened


def test_a_photo_under_a_second_name_or_of_someone_else_takes_force(gallery, portraits):
    first, second, *_ = portraits.values()
    gallery.enroll("a", *first[:2])
    for copy in (first[0], cv2.resize(read_image(first[0]), (300, 300))):
        with pytest.raises(FacekitError, match=r"also enrolled.* as a"):
            gallery.enroll("b", copy)
    with pytest.raises(FacekitError, match=f"{second[0].name}: is unlike the other photos of a"):
        gallery.enroll("a", first[2], second[0])
    assert gallery.people() == {"a": 2}
    gallery.enroll("a", second[0], force=True)
    assert gallery.people() == {"a": 3}


def test_in_one_batch_the_odd_photo_is_left_out(gallery, portraits):
    first, second, third, fourth = portraits.values()
    photos = [("a", second[0]), *(("a", x) for x in first), ("b", third[0]), ("c", third[0]), ("d", fourth[0])]
    assert [bool(x.error) for x in gallery.enroll_all(photos)] == [True, False, False, False, True, True, False]


@pytest.mark.parametrize("model", ["recogniser", "uncalibrated"])
def test_a_flat_folder_is_never_one_person(request, facekit, yunet, portraits, tmp_path, model):
    models = ("--model", request.getfixturevalue(model), "--detector", yunet)
    (tmp_path / "staff").mkdir()
    for photo in [*next(iter(portraits.values())), *(photos[0] for photos in portraits.values())][1:5]:
        shutil.copy(photo, "staff")
    for given in (["staff"], sorted((tmp_path / "staff").iterdir())):
        facekit("enroll", "g.db", *given, *models).refused("staff", "--by-filename")
    assert facekit("enroll", "g.db", "staff", "--by-filename", *models).status == 0
    assert list(facekit("gallery", "list", "g.db", "--json").json) == sorted(x.stem for x in given)


def test_a_gallery_calibrates_itself_once_it_has_enough_people(edgeface, lfw, tmp_path):
    pipeline, folders = Pipeline(edgeface), [sorted(x.iterdir()) for x in sorted((lfw / "crops").iterdir())[:400]]
    rows = pipeline.embedder.embed_all([photos[0] for photos in folders])
    with Gallery(tmp_path / "g.db", pipeline) as gallery:
        gallery.add_embeddings(map(str, range(20)), rows[:20])
        with pytest.raises(FacekitError, match=r"facekit calibrate.* or enrol 50 people"):
            gallery.search(rows[0])
        gallery.add_embeddings(map(str, range(20, 150)), rows[20:150])
        assert "150 of the gallery's own people" in gallery.describe_threshold()
        assert sum(x.name is not None for x in gallery.search(rows[150:])) <= 5
        again = {str(number): photos[1] for number, photos in enumerate(folders[:150]) if len(photos) > 1}
        names = [x.name for x in gallery.search(pipeline.embedder.embed_all(list(again.values())))]
        assert np.mean(np.array(names) == list(again)) > 0.85


def test_a_gallery_full_of_look_alikes_raises_their_threshold(gallery):
    random = np.random.default_rng(0)
    crowd = unit(unit(random.normal(size=(300, 128))) + 1.1 * np.eye(128)[0])
    gallery.add_embeddings(map(str, range(100)), crowd[:100])
    assert np.mean((crowd[100:] @ crowd[:100].T).max(1) >= gallery.threshold()[0]) > 0.9
    assert not any(match.name for match in gallery.search(crowd[100:]))
    again = unit(crowd[:100] + 0.25 * unit(random.normal(size=(100, 128))))
    assert [match.name for match in gallery.search(again)] == list(map(str, range(100)))


def test_another_writers_enrolment_costs_only_its_own_rows(gallery, pipeline, tmp_path, monkeypatch):
    rows, read = unit(np.random.default_rng(0).normal(size=(1001, 128))), []
    gallery.add_embeddings(map(str, range(1000)), rows[:1000])
    gallery.search(rows[0])
    with Gallery(tmp_path / "people.db", pipeline) as other:
        other.add_embeddings(["new"], rows[1000])
    convert = np.frombuffer
    monkeypatch.setattr(
        index.np, "frombuffer", lambda content, *rest: read.append(len(content)) or convert(content, *rest)
    )
    assert gallery.search(rows[1000])[0].name == "new" and read == [128 * 4]


def test_a_version_1_gallery_opens_whole_and_changes_only_when_written(pipeline, portraits, tmp_path):
    path, (first, second, *_) = tmp_path / "old.db", portraits.values()
    with sqlite3.connect(path) as old:
        old.executescript(
            """CREATE TABLE model (fingerprint TEXT NOT NULL, name TEXT NOT NULL);
            CREATE TABLE faces (id INTEGER PRIMARY KEY, name TEXT NOT NULL, photo BLOB, digest TEXT NOT NULL,
            aligned INTEGER NOT NULL, embedding BLOB NOT NULL, UNIQUE (name, digest));
            PRAGMA application_id = 1718315380; PRAGMA user_version = 1"""
        )
        old.execute("INSERT INTO model VALUES (?, 'mobilefacenet')", (pipeline.embedder.model.fingerprint,))
        old.execute(
            "INSERT INTO faces VALUES (7, 'a', NULL, '0', 0, ?)", (pipeline.embed_subject(first[0])[1].tobytes(),)
        )
    before = path.read_bytes()
    with Gallery(path, pipeline) as gallery:
        assert gallery.identify(first[1])[0][1].name == "a"
        with pytest.raises(FacekitError, match="unlike"):
            gallery.enroll("a", second[0])
        assert path.read_bytes() == before
        gallery.enroll("b", second[0])
        assert [gallery.identify(photos[1])[0][1].name for photos in (first, second)] == ["a", "b"]
