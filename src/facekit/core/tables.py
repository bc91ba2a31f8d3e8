"""Text files whose rows name photos, as people and spreadsheets save them."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike, read_bytes
from facekit.core.folders import IMAGE_SUFFIXES, has_suffix

MAX_TABLE_BYTES = 1 << 30
MXNET_LIST = frozenset([".lst"])
Row = tuple[int, list[str]]
_PERSON_HEADINGS = ("person", "identity", "label", "name")
_SEPARATORS = "\t;|,"
SUFFIX_PATTERN = "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES))
# With spaces between fields, a photo's name runs up to its suffix.
_SPACED_FIELD = re.compile(rf'"[^"]*"|\S.*?(?:{SUFFIX_PATTERN})(?=\s|$)|\S.*', re.IGNORECASE)


def read_text(path: PathLike) -> str:
    try:
        text = read_bytes(path, MAX_TABLE_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FacekitError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise FacekitError(f"{path}: not UTF-8 text; save it as UTF-8")
    return text


def read_rows(path: PathLike) -> list[Row]:
    """Each line's number and its fields. Empty rows and `#` comments are dropped."""
    lines = [
        (number, line)
        for number, line in enumerate(read_text(path).splitlines(), 1)
        if line.strip() and not line.startswith("#")
    ]
    # A separator is in nearly every line; one that is in a few is part of a name or a title.
    sample = [line for _, line in lines[:1] + lines[1:][-200:]]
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
        if any(fields := [field.strip() for field in fields]):
            rows.append((number, fields))
    return rows


def names_photos(fields: list[str]) -> bool:
    return any(has_suffix(field, IMAGE_SUFFIXES) for field in fields)


def photo_rows(
    path: PathLike, rows: list[Row], label_headings: tuple[str, ...]
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's number, photos and other cells. If a header names the label's column, that is the only other cell."""
    first = next((index for index, (_, fields) in enumerate(rows) if names_photos(fields)), None)
    if first is None:
        raise FacekitError(f"{path}: names no photos")
    titles = [fields for _, fields in rows[:first][-5:]]
    header = [field.lower() for field in titles[-1]] if titles and len(titles[-1]) > 1 else []
    column = next((header.index(name) for name in label_headings if name in header), None)
    for number, fields in rows[first:]:
        # Files that were joined repeat their header.
        if fields not in titles:
            photos = [field for field in fields if has_suffix(field, IMAGE_SUFFIXES)]
            # A column called `name` may hold the photos.
            named = column is not None and not names_photos(fields[column : column + 1])
            others = fields[column : column + 1] if named and column is not None else fields
            yield number, photos, [field for field in others if field and field not in photos]


def locate(root: PathLike, photo: str) -> str:
    """A listed photo's path. Windows writes backslashes, and macOS spells accents differently."""
    photo = photo.replace("\\", "/")
    spellings = (
        [photo] if photo.isascii() else [photo, *(unicodedata.normalize(form, photo) for form in ("NFC", "NFD"))]
    )
    paths = [os.path.join(root, spelling) for spelling in spellings]
    return next((path for path in paths[1:] if os.path.exists(path) and not os.path.exists(paths[0])), paths[0])


def read_list(path: PathLike, root: PathLike) -> tuple[list[str], list[str]]:
    """Photos and their people, from rows of `photo` and `person`. With no person, the photo's folder names one."""
    files, people, labels = [], [], None
    rows, mxnet = read_rows(path), False
    if has_suffix(path, MXNET_LIST):
        rows = [(number, _mxnet_fields(fields)) for number, fields in rows]
        # A plain list may have that suffix too.
        mxnet = any(len(others) > 1 for _, _, others in photo_rows(path, rows, _PERSON_HEADINGS))
    for number, photos, others in photo_rows(path, rows, _PERSON_HEADINGS):
        if mxnet:
            others = [_mxnet_person(path, number, others)]
        labels = min(len(others), 1) if labels is None else labels
        if len(photos) != 1 or len(others) != labels:
            expected = "one photo and one person" if labels else "one photo"
            raise FacekitError(f"{path}, line {number}: expected {expected}, found {photos + others}")
        files.append(locate(root, photos[0]))
        people.append(unicodedata.normalize("NFC", others[0] if labels else Path(files[-1]).parent.name))
    return files, people


def _mxnet_fields(fields: list[str]) -> list[str]:
    """Where spaces have replaced the tabs, the index and labels would pass for the start of the photo's name."""
    spaced = re.fullmatch(r"((?:[\d.e-]+ +){2,})(.+)", fields[0]) if len(fields) == 1 else None
    return [*spaced[1].split(), spaced[2]] if spaced else fields


def _mxnet_person(path: PathLike, line: int, numbers: list[str]) -> str:
    """A row is an index, one label or more, and a photo. As in RecordIO, the first label is the person."""
    whole = [re.fullmatch(r"(-?\d{1,18})(?:[.,]0*)?", number) for number in [*numbers, "", ""][:2]]
    if not (whole[0] and whole[1]):
        raise FacekitError(
            f"{path}, line {line}: expected an index and a whole number for the person, found {numbers[:2]}"
        )
    return str(int(whole[1][1]))
