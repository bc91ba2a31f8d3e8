"""A gallery's vectors in memory. One more face costs one more row, not another reading of the file."""

import sqlite3

import numpy as np

CHUNK = 4096


class GalleryIndex:
    """Use it inside the store's transactions, and call `forget` on deleting rows."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # New objects, since another thread may still be searching the old ones.
        self._names: list[str] = []
        self._vectors = np.zeros((0, 0), np.float32)
        self._last_id, self._others, self._own = 0, None, None

    def current(self, database: sqlite3.Connection, dimension: int) -> tuple[list[str], np.ndarray]:
        # The first changes with other connections' commits, the second with our own.
        others, own = database.execute("PRAGMA data_version").fetchone(), database.total_changes
        if (others, own) != (self._others, self._own):
            (count,) = database.execute("SELECT count(*) FROM faces").fetchone()
            (new,) = database.execute("SELECT count(*) FROM faces WHERE id > ?", (self._last_id,)).fetchone()
            # A photo that is enrolled again replaces its row.
            if others != self._others or len(self._names) + new != count:
                self.forget()
            self._read_new(database, count, dimension)
            self._others, self._own = others, own  # type: ignore[assignment]
        return self._names, self._vectors[: len(self._names)]

    def _read_new(self, database: sqlite3.Connection, count: int, dimension: int) -> None:
        if count > len(self._vectors):
            # Pages that are never written take no memory.
            room = np.empty((2 * count, dimension), np.float32)
            room[: len(self._names)] = self._vectors[: len(self._names)].reshape(-1, dimension)
            self._vectors = room
        cursor = database.execute("SELECT id, name, embedding FROM faces WHERE id > ? ORDER BY id", (self._last_id,))
        while rows := cursor.fetchmany(CHUNK):
            ids, names, vectors = zip(*rows, strict=True)
            start = len(self._names)
            self._vectors[start : start + len(rows)] = np.frombuffer(b"".join(vectors), "<f4").reshape(-1, dimension)
            self._names += names
            self._last_id = ids[-1]
