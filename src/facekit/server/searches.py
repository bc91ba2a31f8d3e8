"""Searching once for all the requests that are waiting to."""

import threading
from concurrent.futures import Future

import numpy as np

from facekit.core.face import Face
from facekit.gallery.gallery import Gallery, Match

Answer = Future[list[tuple[Face, Match]]]


class SharedSearches:
    """Reading a large gallery from memory costs much the same for ten faces as for one.

    A worker that finds a search under way leaves its faces for the next one, and goes on to another photo.
    """

    def __init__(self, gallery: Gallery) -> None:
        self._gallery = gallery
        self._lock = threading.Lock()
        self._waiting: list[tuple[list[Face], np.ndarray, Answer]] = []
        self._searching = False

    def submit(self, faces: list[Face], embeddings: np.ndarray, answer: Answer) -> None:
        with self._lock:
            self._waiting.append((faces, embeddings, answer))
            if self._searching:
                return
            self._searching = True
        while batch := self._take():
            try:
                every_face = [face for own, _, _ in batch for face in own]
                matches = iter(self._gallery.match(every_face, np.concatenate([rows for _, rows, _ in batch])))
            except Exception as error:
                for *_, waiting in batch:
                    waiting.set_exception(error)
            else:
                for own, _, waiting in batch:
                    waiting.set_result([(face, next(matches)) for face in own])

    def _take(self) -> list[tuple[list[Face], np.ndarray, Answer]]:
        with self._lock:
            batch, self._waiting = self._waiting, []
            self._searching = bool(batch)
        return batch
