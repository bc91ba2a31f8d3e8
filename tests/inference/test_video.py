import os
import stat
from pathlib import Path

import cv2
import numpy as np
import pytest

from facekit import Gallery
from facekit.core.image import read_image
from facekit.inference.frames.capture import open_capture
from facekit.inference.frames.recording import read_recording

FRAMES = 40


def write(path, pictures, codec="MJPG"):
    size = pictures[0].shape[1::-1]
    video = cv2.VideoWriter(os.fsencode(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), 25, size)
    for picture in pictures:
        video.write(picture[..., ::-1])
    video.release()
    return Path(path)


def pictures_in(path):
    return [frame.photo.pixels()[0] for frame in read_recording(open_capture(str(path)), str(path))]


@pytest.fixture(scope="module")
def noise():
    """Pictures that do not compress, so that 100 kB is a few frames."""
    return list(np.random.default_rng(0).integers(0, 256, (FRAMES, 144, 176, 3), np.uint8))


@pytest.fixture(scope="module")
def people(portraits):
    return [read_image(photos[0]) for photos in portraits.values()]


@pytest.fixture
def gallery(pipeline, portraits, tmp_path):
    with Gallery(tmp_path / "people.db", pipeline) as gallery:
        gallery.enroll("Zoë", next(iter(portraits.values()))[0])
        yield gallery


@pytest.mark.parametrize("blended", [0, 10], ids=["cut", "dissolve"])
def test_a_name_does_not_outlive_the_face_that_earned_it(facekit, with_models, gallery, people, blended):
    shares = [0] * 8 + list(np.linspace(0, 1, blended + 2)[1:-1]) + [1] * 8
    write("shot.avi", [cv2.addWeighted(people[0], 1 - share, people[1], share, 0) for share in shares])
    rows = facekit("identify", "people.db", "shot.avi", "--json").lines
    names = [row["faces"][0]["name"] for row in rows]
    assert names == [gallery.identify(picture)[0][1].name for picture in pictures_in("shot.avi")]
    assert (names[:8], names[-8:]) == (["Zoë"] * 8, [None] * 8)
    assert [(row["frame"], row["time"]) for row in rows] == [(x, x / 25) for x in range(len(shares))]
    first, last = ({row["faces"][0]["track"] for row in part} for part in (rows[:8], rows[-8:]))
    assert len(first) == len(last) == 1 and first != last

    named, stranger = facekit("identify", "people.db", "shot.avi", "--events", "--json").lines
    assert (named["name"], named["start"], stranger["name"], stranger["end"]) == ("Zoë", 0, None, rows[-1]["time"])
    assert named["end"] < rows[-8]["time"]


def test_detection_alone_follows_a_face_and_notices_a_cut(pipeline, people, tmp_path):
    write(tmp_path / "clip.avi", [np.roll(people[frame // 6], frame - 6, 1) for frame in range(12)])
    assert [scan.tracks for scan in pipeline.scan(tmp_path, embed=False)] == [[frame // 6] for frame in range(12)]


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.ts", "a.mp4"])
def test_a_damaged_video_gives_what_can_be_read_and_then_the_count(pipeline, noise, tmp_path, name):
    content = write(tmp_path / name, noise, "MJPG" if name == "a.avi" else "mp4v").read_bytes()
    middle = len(content) // 2
    damages = {FRAMES - 20: content[:middle] + bytes(100_000) + content[middle + 100_000 :]}
    # This MP4 has its index at the end, without which nothing can be read.
    damages[0 if name == "a.mp4" else 5] = content[:middle]
    for least, damaged in damages.items():
        (tmp_path / name).write_bytes(damaged)
        *frames, last = pipeline.scan(tmp_path / name, embed=False)
        assert [scan.frame for scan in frames] == list(range(len(frames))) and least <= len(frames) < FRAMES
        assert f"{name}: damaged video: {len(frames)} " in last.error if least else "index is lost" in last.error
        assert not least or least < 20 or frames[-1].time > 1


def test_a_damaged_video_is_drawn_and_fails_the_command(facekit, with_models, gallery, noise):
    content = write("a.avi", noise).read_bytes()
    Path("a.avi").write_bytes(content[: len(content) // 2])
    outcome = facekit("identify", "people.db", "a.avi", "--json", "--draw", "drawn")
    assert outcome.status == 2 and f"{len(outcome.lines)} of about {FRAMES} frames" in outcome.err
    assert len(pictures_in("drawn/a.avi.faces.mp4")) == len(outcome.lines)


def test_any_name_and_container_is_read(facekit, with_models, noise):
    codecs = {os.fsdecode(b"caf\xe9.avi"): "MJPG", "a.ts": "mp4v", "b.MTS": "mpg2", "c.3gp": "mp4v", "d.flv": "FLV1"}
    Path("in").mkdir()
    for name, codec in codecs.items():
        write(f"in/{name}", noise[:4], codec)
    outcome = facekit("detect", "in", "--json", "--draw", "drawn")
    assert (outcome.status, outcome.err) == (0, "")
    assert [row["path"] for row in outcome.lines] == [f"in/{name}" for name in sorted(codecs) for _ in range(4)]
    assert len(os.listdir("drawn")) == 20


def test_names_are_drawn_into_photos_and_videos(facekit, with_models, gallery, people):
    pair = np.hstack(people[:2])
    cv2.imwrite("pair.png", pair[..., ::-1])
    clip = write(os.fsdecode(b"\xe9.avi"), [pair] * 5)
    faces = facekit("identify", "people.db", "pair.png", clip, "--json", "--draw", "drawn").lines[0]["faces"]
    video = pictures_in(f"drawn/{clip}.faces.mp4")
    assert len(video) == 5 and {face["name"] for face in faces} == {"Zoë", None}
    for picture in (read_image("drawn/pair.png.faces.jpg"), video[-1]):
        for face in faces:
            left, top = map(round, face["box"][:2])
            plate = picture[top - 13 : top - 2, left + 1 : left + 20].reshape(-1, 3)
            red, green, blue = np.median(plate, 0)
            assert (green > red + 80 if face["name"] else red > blue + 80) and plate.sum(1).min() < 200
    assert {stat.S_IMODE(file.stat().st_mode) for file in Path("drawn").iterdir()} == {0o600}


def test_embeddings_of_a_video_have_times(facekit, with_models, people):
    assert facekit("embed", write("a.avi", people[:3]), "--out", "faces.npz").status == 0
    stored = np.load("faces.npz")
    assert stored["times"].tolist() == pytest.approx([0, 0.04, 0.08])
    assert stored["qualities"].shape == stored["problems"].shape == (3,)
