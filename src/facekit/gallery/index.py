"""A gallery's vectors in memory. One more face costs one more row, not another reading of the file."""

import sqlite3

import numpy as np

from facekit.gallery.store import version_of
from facekit.inference.matching import Enrolled

CHUNK = 4096


class GalleryIndex:
    """Use it inside the store's transactions, before they write."""

    def __init__(self) -> None:
        self._state: tuple[int, int] | None = None
        self._erasures: int | None = None
        self._forget()

    def _forget(self) -> None:
        # New objects, since another thread may still be searching the old ones.
        self._names: list[str] = []
        self._vectors, self._qualities = np.zeros((0, 0), np.float32), np.zeros(0, np.float32)
        self._last_id = 0

    def current(self, database: sqlite3.Connection, dimension: int) -> Enrolled:
        # The first changes with other connections' commits, the second with our own.
        state = database.execute("PRAGMA data_version").fetchone()[0], database.total_changes
        if state != self._state:
            upgraded = version_of(database) > 1
            erasures = database.execute("SELECT count FROM erasures").fetchone()[0] if upgraded else None
            if erasures is None or erasures != self._erasures:
                self._forget()
            self._read_new(database, dimension, "quality" if upgraded else "1")
            self._state, self._erasures = state, erasures
        count = len(self._names)
        return Enrolled(self._names, self._vectors[:count], self._qualities[:count])

    def _read_new(self, database: sqlite3.Connection, dimension: int, quality: str) -> None:
        known, newer = len(self._names), ("FROM faces WHERE id > ?", (self._last_id,))
        count = known + database.execute(f"SELECT count(*) {newer[0]}", newer[1]).fetchone()[0]
        if count > len(self._vectors):
            # Pages that are never written take no memory.
            vectors, qualities = np.empty((2 * count, dimension), np.float32), np.empty(2 * count, np.float32)
            vectors[:known], qualities[:known] = self._vectors[:known].reshape(-1, dimension), self._qualities[:known]
            self._vectors, self._qualities = vectors, qualities
        cursor = database.execute(f"SELECT id, name, embedding, {quality} {newer[0]} ORDER BY id", newer[1])
        while rows := cursor.fetchmany(CHUNK):
            ids, names, blobs, values = zip(*rows, strict=True)
            span = slice(len(self._names), len(self._names) + len(rows))
            self._vectors[span] = np.frombuffer(b"".join(blobs), "<f4").reshape(-1, dimension)
            self._qualities[span] = values
            self._names += names
            self._last_id = ids[-1]
