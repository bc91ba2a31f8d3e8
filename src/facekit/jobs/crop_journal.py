"""The record of which files in a folder `prepare` wrote, and from which photos."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from facekit.core.errors import FacekitError
from facekit.core.files import read_bytes, write_bytes
from facekit.core.image import MAX_FILE_BYTES

FILE, FORMAT_VERSION = ".facekit-crops.jsonl", 1


class Record(NamedTuple):
    # The folder of photos that it came from.
    photos: str
    # See `stamp_of`. Empty if unknown.
    stamp: str
    digest: str


def stamp_of(photo: str) -> str:
    """Changes when another file takes the photo's place, even one of the same size and date."""
    try:
        status = os.stat(photo)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class CropJournal:
    """A line is added before its crop is written, so a killed run leaves no crop unaccounted for."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / FILE
        # By the crop's path in the folder.
        self.records: dict[str, Record] = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            # A line that a full disk cut short has no crop.
            with suppress(ValueError, TypeError, KeyError):
                row = json.loads(line)
                if "crop" in row:
                    self.records[row["crop"]] = Record(*(row[field] for field in Record._fields))
                elif row["format_version"] > FORMAT_VERSION:
                    raise FacekitError(f"{self.path}: has format {row['format_version']}; upgrade facekit")

    def wrote(self, name: str) -> bool:
        """Whether this file is still what `prepare` wrote. A power cut can leave such a file empty."""
        if name not in self.records or (path := self.folder / name).is_symlink() or not path.is_file():
            return False
        content = read_bytes(path, MAX_FILE_BYTES)
        return not content or digest_of(content) == self.records[name].digest

    def add(self, name: str, record: Record) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(_line(name, record))
        except OSError as error:
            raise FacekitError(f"{self.path}: cannot write: {error.strerror}") from error
        self.records[name] = record

    def save(self) -> None:
        header = json.dumps({"format_version": FORMAT_VERSION}).encode() + b"\n"
        write_bytes(self.path, header + b"".join(_line(*item) for item in self.records.items()), private=True)


def _line(name: str, record: Record) -> bytes:
    return json.dumps({"crop": name, **record._asdict()}).encode() + b"\n"
