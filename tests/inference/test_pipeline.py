from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from facekit import FacekitError, Pipeline
from facekit.core.errors import NoFaceError

SAME = 0.95
# A detector's landmarks move a little with the size at which it sees a face.
RESCALED = 0.88


def scene(path, size, *placed):
    """A grey photo with (picture, side, x, y) pasted in."""
    canvas = Image.new("RGB", size, (110, 120, 115))
    for picture, side, x, y in placed:
        canvas.paste(Image.open(picture).resize((side, side), Image.LANCZOS), (x, y))
    canvas.save(path, quality=95)
    return path


@pytest.fixture(params=["yunet", "scrfd"])
def single_shot(request, recogniser):
    return Pipeline(recogniser, request.getfixturevalue(request.param))


@pytest.mark.parametrize("detector", ["yunet", "scrfd", "mtcnn"])
def test_verify_tells_people_apart(request, recogniser, portraits, detector):
    pipeline = Pipeline(recogniser, request.getfixturevalue(detector))
    first, second, *_ = portraits.values()
    assert pipeline.verify(first[0], first[1])
    assert not pipeline.verify(first[0], second[0])


@pytest.mark.parametrize(("orientation", "stored_as"), [(2, 0), (3, 3), (4, 1), (5, 5), (6, 2), (7, 6), (8, 4)])
def test_orientation_changes_neither_face_nor_box(pipeline, portrait, tmp_path, orientation, stored_as):
    upright = scene(tmp_path / "upright.png", (400, 260), (portrait, 250, 140, 0))
    exif = Image.Exif()
    exif[274] = orientation
    Image.open(upright).transpose(stored_as).save(tmp_path / "turned.JPG", exif=exif, quality=97)
    (face, expected), (turned, found) = (pipeline.embed_subject(path) for path in (upright, tmp_path / "turned.JPG"))
    assert turned.box == pytest.approx(face.box, abs=3)
    assert expected @ found > SAME


def test_a_huge_face_in_a_huge_photo(single_shot, portrait, tmp_path):
    face, expected = single_shot.embed_subject(portrait)
    side = round(250 * 2000 / face.size)
    faces, embeddings = single_shot.embed(
        scene(tmp_path / "huge.jpg", (6000, 4000), (portrait, side, 900, 2000 - side // 2))
    )
    assert len(faces) == 1 and faces[0].size == pytest.approx(2000, rel=0.15)
    assert embeddings[0] @ expected > RESCALED


def test_small_faces_in_a_huge_photo(single_shot, portraits, tmp_path):
    photos = [photo for person in portraits.values() for photo in person]
    known = [single_shot.embed_subject(photo) for photo in photos]
    placed = [
        (photo, round(250 * 80 / face.size), 100 + 470 * i, 200 + 310 * i)
        for i, (photo, (face, _)) in enumerate(zip(photos, known, strict=True))
    ]
    faces, embeddings = single_shot.embed(scene(tmp_path / "huge.jpg", (6000, 4000), *placed))
    assert len(faces) == len(photos)
    cosines = (embeddings[np.argsort([face.box[0] for face in faces])] * [x for _, x in known]).sum(1)
    assert np.median(cosines) > RESCALED and cosines.min() > 0.75


@pytest.mark.parametrize("side", [112, 1024])
def test_a_face_that_fills_the_frame(single_shot, portraits, side):
    for photo, *_ in portraits.values():
        face, expected = single_shot.embed_subject(photo)
        x1, y1, x2, y2 = face.box
        tight = Image.open(photo).resize(
            (side, side), Image.LANCZOS, ((x1 + x2 - y2 + y1) / 2, y1, (x1 + x2 + y2 - y1) / 2, y2)
        )
        faces, embeddings = single_shot.embed(tight)
        assert len(faces) == 1 and faces[0].size > 0.6 * side
        # The crop has lost its surroundings, which the recogniser saw before.
        assert embeddings[0] @ expected > 0.8


def test_the_default_finds_the_faces_that_one_look_misses(yunet, shared):
    scenes = sorted((shared / "data/wider/images/0--Parade").iterdir())[:8]
    thorough, quick = (
        sum(len(x.faces) for x in Pipeline(detector=yunet, quick=quick).scan(scenes, embed=False))
        for quick in (False, True)
    )
    assert thorough > 1.2 * quick > 0


@pytest.mark.parametrize("detector", ["yunet", "scrfd", "mtcnn"])
@pytest.mark.parametrize("shape", [(1, 1), (10, 10), (12, 800), (800, 12), (1, 9000)])
def test_slivers_have_no_faces(request, detector, shape):
    assert Pipeline(detector=request.getfixturevalue(detector)).detect(np.full((*shape, 3), 99, np.uint8)) == []


def test_a_bystander_never_matches(pipeline, portraits, tmp_path):
    subject, bystander, *_ = portraits.values()
    dominated = scene(tmp_path / "dominated.jpg", (640, 420), (subject[0], 420, 0, 0), (bystander[0], 200, 430, 100))
    assert len(pipeline.detect(dominated)) == 2
    assert pipeline.verify(dominated, subject[1]) and not pipeline.verify(dominated, bystander[1])
    row = scene(
        tmp_path / "row.jpg",
        (750, 250),
        *((person[0], 250, 250 * i, 0) for i, person in enumerate([subject, bystander, subject])),
    )
    with pytest.raises(NoFaceError, match=r"row.jpg: has 3 faces"):
        pipeline.verify(row, bystander[1])


def test_a_batch_gives_what_each_photo_gives_alone(pipeline, portraits, tmp_path):
    photos = [person[0] for person in portraits.values()]
    photos += [
        scene(tmp_path / "none.png", (90, 70)),
        scene(tmp_path / "two.jpg", (1500, 900), (photos[0], 500, 0, 0), (photos[1], 300, 900, 400)),
    ]
    scans = list(pipeline.scan([*photos[:2], tmp_path / "missing.jpg", *photos[2:]]))
    assert "missing.jpg" in scans.pop(2).error
    assert [len(scan.faces) for scan in scans] == [1, 1, 1, 1, 0, 2]
    for scan, photo in zip(scans, photos, strict=True):
        assert scan.path == str(photo)
        assert scan.embeddings == pytest.approx(pipeline.embed(photo)[1], abs=1e-4)


def test_threads_can_share_a_pipeline(recogniser, yunet, pipeline, portraits):
    photos = [
        Image.open(photo).resize((200 + 20 * i, 200 + 20 * i))
        for person in portraits.values()
        for i, photo in enumerate(person)
    ] * 8
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(Pipeline(recogniser, yunet).embed, photos))
    for photo, (_, embeddings) in zip(photos, results, strict=True):
        assert embeddings == pytest.approx(pipeline.embed(photo)[1], abs=1e-4)


def test_no_threshold_is_borrowed(uncalibrated, yunet, portrait):
    with pytest.raises(FacekitError, match="facekit calibrate"):
        Pipeline(uncalibrated, yunet).verify(portrait, portrait)
