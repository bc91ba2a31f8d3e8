"""Millions of images in a few arrays.

A list of Python objects would be copied, page by page, into every loader process that reads it.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np


class Store(Protocol):
    def read(self, key: int) -> str | bytes:
        """A path, or an encoded image."""

    def name(self, key: int) -> str: ...


@dataclass(frozen=True)
class _Paths:
    # Each path ends in a zero byte, and its key is where it starts.
    joined: bytes

    def read(self, key: int) -> str:
        return os.fsdecode(self.joined[key : self.joined.index(0, key)])

    name = read


@dataclass(frozen=True, eq=False)
class ImageTable(Sequence[Any]):
    store: Store
    keys: np.ndarray

    @classmethod
    def of_paths(cls, paths: Sequence[str]) -> Self:
        joined = os.fsencode("\0".join([*paths, ""]))
        ends = np.flatnonzero(np.frombuffer(joined, np.uint8) == 0)
        return cls(_Paths(joined), np.concatenate([[0], ends + 1])[:-1])

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        """One image or, for a slice or an array, those images."""
        keys = self.keys[index]
        return ImageTable(self.store, keys) if keys.ndim else self.store.read(int(keys))

    def paths(self) -> Iterable[str]:
        """Its files. Records have none."""
        return self if isinstance(self.store, _Paths) else ()

    def name(self, index: int) -> str:
        return self.store.name(int(self.keys[index]))
