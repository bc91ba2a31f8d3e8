"""MXNet's RecordIO, as InsightFace and im2rec write it."""

import array
import mmap
import os
import struct
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from facekit.core.errors import FacekitError, first_line
from facekit.core.files import PathLike
from facekit.data.image_table import ImageTable

MAGIC = 0xCED7230A
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
WHOLE, FIRST, MIDDLE, LAST = range(4)
FRAME, HEADER = struct.Struct("<II"), struct.Struct("<IfQQ")
MAX_RECORD_BYTES = 64 << 20
# Above this, float32 skips whole numbers.
EXACT_FLOATS = 1 << 24


@dataclass(frozen=True)
class RecordFile:
    """A record's key is its offset. No file stays open, so any process may read."""

    path: str

    def name(self, key: int) -> str:
        return f"{self.path}, the record at byte {key}"

    def read(self, key: int) -> bytes:
        return self.record(key)[1]

    def record(self, key: int) -> tuple[tuple[float, ...], bytes]:
        """Its labels and its encoded image."""
        try:
            with open(self.path, "rb") as file:
                file.seek(key)
                content = _joined_parts(file)
            count, label, _, _ = HEADER.unpack_from(content)
            labels = struct.unpack_from(f"<{count}f", content, HEADER.size) if count else (label,)
        except (OSError, ValueError, struct.error) as error:
            raise FacekitError(f"{self.name(key)}: is damaged: {first_line(error)}") from error
        return labels, content[HEADER.size + 4 * count :]


def _joined_parts(file: BinaryIO) -> bytes:
    content = bytearray()
    while True:
        magic, word = FRAME.unpack(file.read(FRAME.size))
        kind, length = word >> LENGTH_BITS, word & LENGTH_MASK
        if magic != MAGIC or kind not in ((MIDDLE, LAST) if content else (WHOLE, FIRST)):
            raise ValueError("no record starts there")
        if len(content) + length > MAX_RECORD_BYTES:
            raise ValueError(f"it is over the limit of {MAX_RECORD_BYTES:,} bytes")
        if file.tell() + length > os.fstat(file.fileno()).st_size:
            raise ValueError("it is cut short")
        content += file.read(length)
        if kind in (WHOLE, LAST):
            return bytes(content)
        # The writer split the record wherever the magic number stood in it.
        content += struct.pack("<I", MAGIC)
        file.seek(-length % 4, os.SEEK_CUR)


def read_records(path: PathLike) -> tuple[ImageTable, np.ndarray]:
    """The records that hold an image, in the order of their keys, and each one's first label."""
    file, index = RecordFile(os.fspath(path)), Path(path).with_suffix(".idx")
    try:
        with open(path, "rb") as opened:
            if opened.read(4) != struct.pack("<I", MAGIC):
                raise FacekitError(f"{path}: not a RecordIO file")
            content = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise FacekitError(f"{path}: {error.strerror}") from error
    words = np.frombuffer(content, "<u4", len(content) // 4)
    offsets = _indexed(index) if index.exists() else _scanned(content, file)
    if outside := offsets[(offsets < 0) | (offsets % 4 > 0) | (offsets > len(content) - 32)][:1].tolist():
        raise FacekitError(f"{file.name(outside[0])}: is not there; the file is cut short, or {index} is another's")
    # A copy that stopped early has lost the end of this one.
    file.record(int(offsets.max()))
    if (labels := _from_ranges(file, words, offsets)) is not None:
        return ImageTable(file, offsets[1 : len(labels) + 1]), labels
    first_labels, has_image = _headers(file, words, offsets)
    if not has_image.any():
        raise FacekitError(f"{path}: holds no photos")
    first_labels = first_labels[has_image]
    if not (np.abs(first_labels) <= EXACT_FLOATS).all() or (first_labels % 1).any():
        raise FacekitError(f"{path}: its labels are not whole numbers up to {EXACT_FLOATS:,}, so they name no people")
    return ImageTable(file, offsets[has_image]), first_labels.astype(np.int32)


def _indexed(index: Path) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="error"):
            keys, offsets = np.loadtxt(index, np.int64, ndmin=2, encoding="utf-8-sig", unpack=True)
    except (OSError, ValueError, Warning) as error:
        raise FacekitError(
            f"{index}: expected lines of a key and an offset ({first_line(error)}); without it the records are scanned"
        ) from error
    return offsets[np.argsort(keys, kind="stable")]


def _scanned(content: mmap.mmap, file: RecordFile) -> np.ndarray:
    offsets, offset = array.array("q"), 0
    while offset < len(content):
        magic, word = FRAME.unpack_from(content, offset) if offset + FRAME.size <= len(content) else (0, 0)
        if magic != MAGIC:
            raise FacekitError(f"{file.name(offset)}: is damaged: no record starts there")
        if word >> LENGTH_BITS <= FIRST or not offset:
            offsets.append(offset)
        offset += FRAME.size + ((word & LENGTH_MASK) + 3 & ~3)
    return np.array(offsets)


def _headers(file: RecordFile, words: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each record's first label, and whether an image follows."""
    labels, has_image = np.empty(len(offsets), np.float32), np.empty(len(offsets), bool)
    # In runs, so that a page of the file is read once for all of its fields.
    for start in range(0, len(offsets), 1 << 14):
        run = slice(start, start + (1 << 14))
        fields = words.take(offsets[run, None] // 4 + [0, 1, 2, 3, 8], mode="clip")
        magic, word, count, label, first_of_array = fields.T
        if (magic != MAGIC).any():
            raise FacekitError(f"{file.name(offsets[run][magic != MAGIC][0])}: is damaged: no record starts there")
        labels[run] = np.where(count > 0, first_of_array, label).view(np.float32)
        has_image[run] = word > HEADER.size + 4 * count.astype(np.int64)
    return labels, has_image


def _from_ranges(file: RecordFile, words: np.ndarray, offsets: np.ndarray) -> np.ndarray | None:
    """InsightFace's sets end with each person's range of keys, which saves reading the whole file for its labels."""
    bounds, image = file.record(int(offsets[0]))
    if image or len(bounds) != 2 or not 1 < bounds[0] < bounds[1] == len(offsets) <= EXACT_FLOATS:
        return None
    images_end = int(bounds[0])
    starts, ends = words.take(offsets[images_end:, None] // 4 + [8, 9], mode="clip").view("<f4").T
    if starts[0] != 1 or ends[-1] != images_end or (starts[1:] != ends[:-1]).any() or not (ends >= starts).all():
        return None
    return np.repeat(np.arange(len(starts), dtype=np.int32), np.diff(ends.astype(np.int64), prepend=1))
