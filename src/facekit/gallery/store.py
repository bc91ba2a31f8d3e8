"""The gallery's SQLite file."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"fkit")
WAIT_SECONDS = 60
_SCHEMA = (
    "CREATE TABLE model (fingerprint TEXT NOT NULL, name TEXT NOT NULL)",
    # `photo` is a path, kept so that the face can be embedded again for another model.
    """CREATE TABLE faces (id INTEGER PRIMARY KEY, name TEXT NOT NULL, photo BLOB, digest TEXT NOT NULL,
       aligned INTEGER NOT NULL, embedding BLOB NOT NULL, UNIQUE (name, digest))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class GalleryStore:
    def __init__(self, path: PathLike, create: bool) -> None:
        self.path = Path(path)
        self._lock = threading.RLock()
        try:
            if create and not self.path.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                # Biometric data: readable by its owner only.
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            if not self.path.is_file():
                raise FacekitError(f"{path}: no such gallery; `facekit enroll` makes one")
            self._database = sqlite3.connect(
                self.path.absolute(), WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._database.execute("PRAGMA trusted_schema = OFF")
            # Overwrite what is deleted. The default journal, unlike a write-ahead log, keeps no copy either.
            self._database.execute("PRAGMA secure_delete = ON")
        except (OSError, sqlite3.Error) as error:
            raise FacekitError(f"{path}: cannot open the gallery: {error}") from error
        with self.transaction(write=self.path.stat().st_size == 0) as database:
            if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                for statement in _SCHEMA:
                    database.execute(statement)
            if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise FacekitError(f"{path}: not a facekit gallery")
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise FacekitError(f"{path}: has gallery format {version}; upgrade facekit")

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                self._database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield self._database
        except sqlite3.Error as error:
            raise FacekitError(f"{self.path}: gallery error: {error}") from error

    def compact(self) -> None:
        """Rewrite the file. Pages that SQLite once rebalanced can hold stale copies of rows deleted since."""
        try:
            with self._lock:
                self._database.execute("VACUUM")
        except sqlite3.Error as error:
            raise FacekitError(f"{self.path}: changed, but could not be compacted: {error}") from error

    def close(self) -> None:
        self._database.close()
