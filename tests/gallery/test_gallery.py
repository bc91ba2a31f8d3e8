import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from facekit import FacekitError, Gallery, Pipeline
from facekit.gallery.index import GalleryIndex
from facekit.runtime.model_file import ModelFile


def unit(count, seed=0):
    rows = np.random.default_rng(seed).normal(size=(count, 128)).astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "people.db"


@pytest.fixture
def gallery(path, pipeline):
    with Gallery(path, pipeline) as opened:
        yield opened


@pytest.fixture
def other_model(recogniser, yunet):
    return Pipeline(ModelFile.open(recogniser).with_card(name="other", std=120.0), yunet)


def name_in(gallery, photo):
    return gallery.identify(photo)[0][1].name


def test_people_are_named_and_strangers_are_not(gallery, portraits):
    *known, stranger = portraits
    assert name_in(gallery, portraits[stranger][0]) is None
    for name in known:
        gallery.enroll(name, *portraits[name][:2])
    assert [name_in(gallery, photos[2]) for photos in portraits.values()] == [*known, None]


def test_add_replace_and_remove_change_only_that(gallery, portraits):
    first, second, third, _ = portraits.values()
    gallery.enroll("Zoe\u0308", first[0], first[0])
    gallery.enroll("'; DROP TABLE faces; --", *second[:2])
    gallery.enroll("Zoë", first[1])
    assert gallery.people() == {"'; DROP TABLE faces; --": 2, "Zoë": 2}
    gallery.enroll("Zoë", third[0], replace=True)
    assert (name_in(gallery, first[0]), name_in(gallery, third[1])) == (None, "Zoë")
    with pytest.raises(FacekitError, match="no face"):
        gallery.enroll("Zoë", first[0], np.zeros((50, 50, 3), np.uint8), replace=True)
    with pytest.raises(FacekitError, match="Nobody"):
        gallery.remove("Zoë", "Nobody")
    assert gallery.people()["Zoë"] == 1
    gallery.remove("Zoë")
    assert gallery.people() == {"'; DROP TABLE faces; --": 2}


def test_a_removed_person_is_gone_from_the_disk(gallery, path):
    rows = unit(600)
    gallery.add_embeddings([f"person-{i % 3}" for i in range(600)], rows)
    gallery.remove("person-1")
    stored = b"".join(file.read_bytes() for file in path.parent.iterdir())
    assert [row.tobytes()[:64] in stored for row in rows] == [i % 3 != 1 for i in range(600)]
    assert b"person-1" not in stored and path.stat().st_mode & 0o077 == 0


def test_search_is_exact_and_sees_other_writers(gallery, path, pipeline):
    rows = unit(5000)
    assert gallery.search(rows[0])[0].name is None

    def write(part):
        with Gallery(path, pipeline) as writer:
            for start in range(part * 2500, part * 2500 + 2500, 250):
                writer.add_embeddings(map(str, range(start, start + 250)), rows[start : start + 250])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, (0, 1)))
    assert [match.name for match in gallery.search(rows[::97])] == [str(i) for i in range(0, 5000, 97)]
    queries = unit(20, seed=1)
    assert [match.similarity for match in gallery.search(queries)] == pytest.approx((queries @ rows.T).max(1), abs=1e-6)


def test_kill_in_the_middle_of_a_write_loses_nothing(gallery, path, recogniser):
    gallery.add_embeddings(["kept"], unit(1))
    before = path.stat().st_size
    program = f"""
import os, numpy as np, facekit
names = (str(i) if i < 19999 else os.kill(os.getpid(), 9) for i in range(20000))
gallery = facekit.Gallery({str(path)!r}, facekit.Pipeline({str(recogniser)!r}))
gallery.add_embeddings(names, np.full((20000, 128), 128**-0.5))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert path.stat().st_size > before
    with Gallery(path) as reopened:
        assert reopened.people() == {"kept": 1}


def test_false_matches_do_not_grow_with_the_gallery(gallery, pipeline, lfw):
    people = sorted((lfw / "crops").iterdir())[1500:4200]
    rows = pipeline.embedder.embed_all([min(person.iterdir()) for person in people])
    strangers, thresholds = rows[:1200], []
    for start, end in ((1200, 1300), (1300, len(rows))):
        gallery.add_embeddings([person.name for person in people[start:end]], rows[start:end])
        thresholds.append(gallery.threshold()[0])
        assert np.mean([match.name is not None for match in gallery.search(strangers)]) < 0.025
    assert thresholds[1] > thresholds[0] + 0.05
    assert np.mean((strangers @ rows[1200:].T).max(1) >= thresholds[0]) > 0.1


def test_another_model_is_refused_but_a_new_threshold_is_not(gallery, path, portrait, other_model, uncalibrated, yunet):
    gallery.enroll("a", portrait)
    for use in (lambda x: x.identify(portrait), lambda x: x.enroll("b", portrait)):
        with (
            Gallery(path, other_model) as opened,
            pytest.raises(FacekitError, match=r"with mobilefacenet .* not other"),
        ):
            use(opened)
    with Gallery(path, Pipeline(uncalibrated, yunet)) as opened:
        opened.enroll("b", portrait, force=True)
    assert gallery.people() == {"a": 1, "b": 1}


def test_migration_moves_everything_or_nothing(gallery, path, portraits, other_model, tmp_path):
    (tmp_path / "photos").mkdir()
    for name, photos in portraits.items():
        gallery.enroll(name, shutil.copy(photos[0], tmp_path / "photos"))
    (tmp_path / "photos").rename(tmp_path / "moved")
    with Gallery(path, other_model) as moving:
        with pytest.raises(FacekitError, match=r"unchanged, as 4 of 4 .* --photos"):
            moving.migrate()
        assert [name_in(gallery, photos[0]) for photos in portraits.values()] == list(portraits)
        assert moving.migrate(tmp_path / "moved") == 4
        assert [name_in(moving, photos[1]) for photos in portraits.values()] == list(portraits)


def test_other_files_are_left_alone(path, tmp_path):
    path.write_text("my notes " * 50)
    with sqlite3.connect(tmp_path / "other.db") as database:
        database.execute("CREATE TABLE mine (x)")
    for file in (path, tmp_path / "other.db"):
        before = file.read_bytes()
        with pytest.raises(FacekitError, match=file.name):
            Gallery(file)
        assert file.read_bytes() == before


def test_the_vectors_in_memory_follow_any_order_of_changes(pipeline, tmp_path):
    random = np.random.default_rng(0)
    vectors, enrolled = np.eye(8, 128, dtype=np.float32), set()
    with Gallery(tmp_path / "a.db", pipeline) as gallery, Gallery(tmp_path / "a.db", pipeline) as other:
        for person, writer, leaves, looks in zip(
            random.integers(8, size=150), *(random.random((3, 150)) < 0.4), strict=True
        ):
            if leaves and person in enrolled:
                (other if writer else gallery).remove(str(person))
                enrolled.remove(person)
            else:
                (other if writer else gallery).add_embeddings([str(person)], vectors[person])
                enrolled.add(person)
            if not looks:
                assert [x.name for x in gallery.search(vectors)] == [
                    str(x) if x in enrolled else None for x in range(8)
                ]


def test_a_forced_enrolment_reads_no_vectors_and_still_refuses_another_model(
    gallery, path, other_model, portrait, monkeypatch
):
    monkeypatch.delattr(GalleryIndex, "current")
    gallery.enroll("Ann", portrait, force=True)
    with Gallery(path, other_model) as other, pytest.raises(FacekitError, match="was enrolled with"):
        other.enroll("Ann", portrait, force=True, replace=True)
    assert gallery.people() == {"Ann": 1}
