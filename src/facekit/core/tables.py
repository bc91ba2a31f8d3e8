"""Text files whose rows name photos, as people and spreadsheets save them."""

import csv
import re
import unicodedata
from pathlib import Path

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike, read_bytes
from facekit.core.folders import IMAGE_SUFFIXES, has_suffix

MAX_TABLE_BYTES = 1 << 30
Row = tuple[int, list[str]]
_SEPARATORS = "\t;|,"
_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES))
# With spaces between fields, a photo's name runs up to its suffix.
_SPACED_FIELD = re.compile(rf'"[^"]*"|\S.*?(?:{_SUFFIX})(?=\s|$)|\S.*', re.IGNORECASE)


def read_rows(path: PathLike) -> list[Row]:
    """Each line's number and its fields. Empty cells, empty rows and `#` comments are dropped."""
    try:
        text = read_bytes(path, MAX_TABLE_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FacekitError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise FacekitError(f"{path}: not UTF-8 text; save it as UTF-8")
    lines = [
        (number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip() and not line.startswith("#")
    ]
    # A separator is in nearly every line; one that is in a few is part of a name or a title.
    sample = [line for _, line in lines[-200:]]
    counts = {separator: sum(separator in line.strip() for line in sample) for separator in _SEPARATORS}
    separator = max(counts, key=counts.__getitem__)
    rows = []
    for number, line in lines:
        try:
            if 2 * counts[separator] > len(sample) and separator in line:
                fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            else:
                fields = [field.strip('"') for field in _SPACED_FIELD.findall(line)] if len(line) < 4096 else [line]
        except csv.Error as error:
            raise FacekitError(f"{path}, line {number}: {error}") from error
        if fields := [field.strip() for field in fields if field.strip()]:
            rows.append((number, fields))
    return rows


def split_photos(fields: list[str]) -> tuple[list[str], list[str]]:
    """The fields that name photos, and the others."""
    photos = [field for field in fields if has_suffix(field, IMAGE_SUFFIXES)]
    return [photo.replace("\\", "/") for photo in photos], [field for field in fields if field not in photos]


def photo_rows(path: PathLike, rows: list[Row]) -> list[Row]:
    """Drop the title and header above the first photo, and any repeat of them further down."""
    first = next((index for index, (_, fields) in enumerate(rows) if split_photos(fields)[0]), None)
    if first is None:
        raise FacekitError(f"{path}: names no photos")
    headings = [fields for _, fields in rows[:first][-5:]]
    return [row for row in rows[first:] if row[1] not in headings]


def read_list(path: PathLike, root: PathLike) -> tuple[list[str], list[str]]:
    """Photos and their people, from rows of `photo` and `person`. With no person, the photo's folder names one."""
    rows = photo_rows(path, read_rows(path))
    labelled = len(rows[0][1]) > 1
    files, people = [], []
    for number, fields in rows:
        photos, others = split_photos(fields)
        if len(photos) != 1 or len(others) != labelled:
            expected = "one photo and one person" if labelled else "one photo"
            raise FacekitError(f"{path}, line {number}: expected {expected}, found {fields}")
        files.append(str(Path(root, photos[0])))
        people.append(unicodedata.normalize("NFC", others[0] if labelled else Path(photos[0]).parent.name))
    return files, people
