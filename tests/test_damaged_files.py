"""Whatever happens to a file, each of our readers gives a result or one clear message, in little time and memory."""

import pickle
import random
import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from facekit import FacekitError
from facekit.core.card import Calibration, ModelCard
from facekit.core.scenes import read_scenes
from facekit.core.tables import read_list
from facekit.data.photo_set import PhotoSet
from facekit.evaluation.profile import Profile
from facekit.evaluation.protocols import read_protocol
from facekit.zoo.entry import parse_catalogue

TRIALS, MAX_SECONDS, MAX_BYTES = 400, 2, 16 << 20
TOKENS = [
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    bytes(8),
    b"\x0a\x23\xd7\xce",
    b"r\xff\xff\xff\x0f",
    b"\x96" + b"\x40" * 4 + bytes(4),
]
TOKENS += [b"9" * 30, b"-1", b"1e999", b"nan", b"null", b"[]", b"{}", b'"', b"\n", b"\t", b",", b"#", b"[" * 2000]


def damaged(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at, token = chance.randrange(len(content) + 1), chance.choice(TOKENS)
        match chance.randrange(5):
            case 0:
                content[at : at + 1] = chance.randbytes(1)
            case 1:
                content[at : at + len(token)] = token
            case 2:
                content[at : at + chance.randrange(6)] = token
            case 3:
                del content[at : at + chance.choice([1, 4, 10**6])]
            case 4:
                content[at:at] = content[chance.randrange(at + 1) : at]
    return bytes(content)


def read_all_records(path):
    return list(PhotoSet.find(path.with_suffix(".rec")).images)


def use_card(path):
    card = ModelCard.from_json(path.read_text(errors="replace"), path)
    return card.calibration and card.calibration.threshold_at(1e-6)


CARD = replace(ModelCard("a"), calibration=Calibration(0.01, {"0.1": 0.2, "0.01": 0.3}, 5, 900)).to_json()
READERS = {
    "set.rec": (None, read_all_records),
    "set.idx": (None, read_all_records),
    "unindexed.rec": (None, read_all_records),
    "set.bin": (
        pickle.dumps(([b"a", np.arange(9, dtype=np.uint8)] * 10, np.arange(10) % 2 == 0), 4),
        lambda path: read_protocol(path, None),
    ),
    "pairs.csv": (
        "a,b,same\n" + "a/a_0001.jpg,a/a_0002.jpg,1\na/a_0001.jpg,b/b_0001.jpg,0\n" * 5,
        lambda path: read_protocol(path, None),
    ),
    "pairs.txt": ("5\n" + "a\t1\t2\na\t1\tb\t1\n" * 5, lambda path: read_protocol(path, None)),
    "list.txt": ("photo person\na/a_0001.jpg a\nb/b_0001.jpg b\n", lambda path: read_list(path, ".")),
    "wider.txt": ("a.jpg\n2\n1 2 3 4 0 0 0 0 0 0\n5 6 7 8 0 0 0 1 0 0\nb.jpg\n0\n0 0 0 0 0 0 0 0 0 0\n", read_scenes),
    "retinaface.txt": ("# a.jpg\n1 2 3 4" + " 2 3 0" * 5 + " 0.5\n# b.jpg\n1 2 3 4\n", read_scenes),
    "card.json": (CARD, use_card),
    "profile.json": ('{"model":"a","device":"b","layers":{"c":0.5},"other_ms":0.1,"format_version":1}', Profile.load),
    "catalogue.json": (
        f'{{"format_version":1,"models":{{"a":{{"task":"detection","file":"a.onnx","sha256":"{"0" * 64}"}}}}}}',
        lambda path: parse_catalogue(path.read_bytes(), path),
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", READERS)
def test_a_reader_reads_or_refuses(name, tmp_path, write_records):
    for photo in ("a/a_0001.jpg", "a/a_0002.jpg", "b/b_0001.jpg"):
        (tmp_path / photo).parent.mkdir(exist_ok=True)
        (tmp_path / photo).touch()
    records = [
        ([4, 6], b""),
        (0, b"one"),
        (0, b"two\0\x0a\x23\xd7\xce"),
        ([1, 7], b"three"),
        ([1, 3], b""),
        ([3, 4], b""),
    ]
    write_records(tmp_path / "set.rec", records)
    write_records(tmp_path / "unindexed.rec", records).with_suffix(".idx").unlink()
    (content, read), path = READERS[name], tmp_path / name
    content = content.encode() if isinstance(content, str) else content or path.read_bytes()
    path.write_bytes(content)
    read(path)
    chance, refused = random.Random(name), 0
    tracemalloc.start()
    try:
        for _ in range(TRIALS):
            # A new file, since the last one may still be mapped.
            path.unlink()
            path.write_bytes(damaged(content, chance))
            start = time.process_time()
            try:
                read(path)
            except FacekitError as error:
                refused += 1
                assert str(path.with_suffix("")) in str(error) and "\n" not in str(error), path.read_bytes()
            assert time.process_time() - start < MAX_SECONDS and tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()
    assert refused > TRIALS / 10
