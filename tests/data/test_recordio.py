import struct

import pytest

from facekit import FacekitError
from facekit.core.image import read_image
from facekit.data.photo_set import PhotoSet
from facekit.data.recordio import read_records

MAGIC = struct.pack("<I", 0xCED7230A)
PHOTOS = [(7, b"one"), (7, b"1234" + MAGIC + MAGIC + b"two"), ([900, 5], b"x" + MAGIC), (1, MAGIC), (1, b"five")]
INSIGHTFACE = [([6, 9], b""), *PHOTOS, ([1, 3], b""), ([3, 4], b""), ([4, 6], b"")]


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    "records", [PHOTOS, INSIGHTFACE, INSIGHTFACE[:-3], [([5, 9], b""), *INSIGHTFACE[1:]]], ids=range(4)
)
def test_every_layout_gives_the_photos_and_their_people(write_records, tmp_path, records, indexed):
    write_records(tmp_path / "train.rec", records)
    if not indexed:
        (tmp_path / "train.idx").unlink()
    photos = PhotoSet.find(tmp_path)
    assert list(photos.images) == [payload for _, payload in PHOTOS]
    assert [photos.people.index(person) for person in photos.people] == [0, 0, 2, 3, 3]


def test_im2rec_s_own_file(shared):
    images, _ = read_records(shared / "data/formats/im2rec_sample.rec")
    listed = [line.split("\t") for line in (shared / "data/formats/im2rec_sample.lst").read_text().splitlines()]
    assert len(images) == len(listed) == 12
    for key, image, row in zip(images.keys, images, listed, strict=True):
        assert images.store.record(key)[0] == pytest.approx([float(x) for x in row[1:-1]])
        assert read_image(image).shape == (int(row[4]), int(row[3]), 3)


def test_an_index_as_windows_saves_it(write_records, tmp_path):
    index = write_records(tmp_path / "a.rec", PHOTOS).with_suffix(".idx")
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_records(tmp_path / "a.rec")[1].tolist() == [7, 7, 900, 1, 1]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda rec, idx: rec.write_bytes(rec.read_bytes()[:-4]), "cut short"),
        (lambda rec, idx: rec.write_bytes(rec.read_bytes()[:100]), "cut short"),
        (lambda rec, idx: rec.write_bytes(b""), "not a RecordIO"),
        (lambda rec, idx: idx.write_text("0\t0\n1\t8\n"), "no record starts there"),
        (lambda rec, idx: idx.write_text(""), "a key and an offset"),
        (lambda rec, idx: idx.write_text("key\toffset\n"), "a key and an offset"),
    ],
)
def test_damage_is_named(write_records, tmp_path, damage, words):
    damage(write_records(tmp_path / "a.rec", PHOTOS), tmp_path / "a.idx")
    with pytest.raises(FacekitError, match=rf"a\.(rec|idx).*{words}"):
        read_records(tmp_path / "a.rec")


def test_labels_that_are_not_people_are_refused(write_records, tmp_path):
    with pytest.raises(FacekitError, match="not whole numbers"):
        read_records(write_records(tmp_path / "a.rec", [(0.5, b"x"), (1.5, b"y")]))
