"""The gallery's SQLite file."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from facekit.core.errors import GalleryError
from facekit.core.files import PathLike

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"fkit")
WAIT_SECONDS = 60
_VERSION_1 = (
    "CREATE TABLE model (fingerprint TEXT NOT NULL, name TEXT NOT NULL)",
    # `photo` is a path, kept so that the face can be embedded again for another model.
    """CREATE TABLE faces (id INTEGER PRIMARY KEY, name TEXT NOT NULL, photo BLOB, digest TEXT NOT NULL,
       aligned INTEGER NOT NULL, embedding BLOB NOT NULL, UNIQUE (name, digest))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    "PRAGMA user_version = 1",
)
# The first write upgrades a file, so that one which is only read stays as it is.
_TO_VERSION_2 = (
    "ALTER TABLE faces ADD COLUMN quality REAL NOT NULL DEFAULT 1",
    "CREATE INDEX digests ON faces (digest)",
    # JSON of the card's lineage and bridges, with which a model can search the faces that its child enrolled.
    "ALTER TABLE model ADD COLUMN relatives TEXT NOT NULL DEFAULT '{}'",
    # While this count stays, a reader needs only the rows that are new.
    "CREATE TABLE erasures (count INTEGER NOT NULL)",
    "INSERT INTO erasures VALUES (0)",
    "PRAGMA user_version = 2",
)


def version_of(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


def erase(database: sqlite3.Connection, name: str | None = None) -> int:
    """Delete one person's faces, or all faces. Returns how many there were."""
    where = ("", ()) if name is None else (" WHERE name = ?", (name,))
    if count := database.execute(f"DELETE FROM faces{where[0]}", where[1]).rowcount:
        database.execute("UPDATE erasures SET count = count + 1")
    return count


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
                raise GalleryError(f"{path}: no such gallery; `facekit enroll` makes one")
            self._database = sqlite3.connect(
                self.path.absolute(), WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._database.execute("PRAGMA trusted_schema = OFF")
            # Overwrite what is deleted. The default journal, unlike a write-ahead log, keeps no copy either.
            self._database.execute("PRAGMA secure_delete = ON")
        except (OSError, sqlite3.Error) as error:
            raise GalleryError(f"{path}: cannot open the gallery: {error}") from error
        with self._transaction(write=self.path.stat().st_size == 0) as database:
            if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                for statement in (*_VERSION_1, *_TO_VERSION_2):
                    database.execute(statement)
            if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise GalleryError(f"{path}: not a facekit gallery")
            if (version := version_of(database)) > FORMAT_VERSION:
                raise GalleryError(f"{path}: has gallery format {version}; upgrade facekit")

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._transaction(write) as database:
            if write and version_of(database) < FORMAT_VERSION:
                for statement in _TO_VERSION_2:
                    database.execute(statement)
            yield database

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                self._database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield self._database
        except sqlite3.Error as error:
            raise GalleryError(f"{self.path}: gallery error: {error}") from error

    def compact(self) -> None:
        """Rewrite the file. Pages that SQLite once rebalanced can hold stale copies of rows deleted since."""
        try:
            with self._lock:
                self._database.execute("VACUUM")
        except sqlite3.Error as error:
            raise GalleryError(f"{self.path}: changed, but could not be compacted: {error}") from error

    def close(self) -> None:
        self._database.close()
