"""Sets of photos, and their division into people to learn from and people to score on."""

import logging
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.core.folders import find_files
from facekit.core.tables import read_list

log = logging.getLogger(__name__)

MAX_HELD_OUT_PHOTOS = 6000


@dataclass(frozen=True)
class Photos:
    source: str
    files: list[str]
    # None where nobody has said who is in them.
    people: list[str] | None = None

    def __len__(self) -> int:
        return len(self.files)

    @classmethod
    def find(cls, root: PathLike, listing: PathLike | None = None) -> Self:
        """From a list file, a folder for each person, or one flat folder of unlabelled photos."""
        if not os.path.isdir(root):
            raise FacekitError(f"{root}: no such folder")
        if listing is not None:
            files, people = read_list(listing, root)
            return cls(str(listing), files, people if len(set(people)) > 1 else None)
        files = find_files([root])
        parts = [Path(file).relative_to(root).parts for file in files]
        nested = [index for index, names in enumerate(parts) if len(names) > 1]
        if 2 * len(nested) < len(files) or len({parts[index][0] for index in nested}) < 2:
            return cls(str(root), files)
        report_left_out([f"{files[i]}: is in no person's folder" for i, names in enumerate(parts) if len(names) == 1])
        return cls(str(root), [files[i] for i in nested], [parts[i][0] for i in nested])

    def only(self, chosen: list[bool] | np.ndarray) -> Self:
        indices = np.flatnonzero(chosen)
        return type(self)(
            self.source, [self.files[i] for i in indices], self.people and [self.people[i] for i in indices]
        )

    def hold_out(self, share: float, least: int = 2) -> tuple[Self, Self]:
        """The rest, and a share of the people (without labels, of the photos). The same on every run."""
        units = self.people or self.files
        counts = Counter(units)
        order = np.random.default_rng(0).permutation(sorted(counts)).tolist()
        # One much-photographed person must not fill the held-out set.
        order.sort(key=lambda unit: counts[unit] > MAX_HELD_OUT_PHOTOS // 20)
        share = min(share, MAX_HELD_OUT_PHOTOS / len(units))
        # Only people with several photos give pairs of the same person, so each side gets its share of them.
        several, single = ([unit for unit in order if (counts[unit] > 1) == wanted] for wanted in (True, False))
        held = set(several[: max(least, round(share * len(several)))])
        held |= set(single[: max(least - len(held), round(share * len(single)))])
        if len(order) - len(held) < 2:
            kind = "people" if self.people else "photos"
            raise FacekitError(f"{self.source}: has {len(order)} {kind}, too few to hold {len(held)} out for scoring")
        chosen = np.array([unit in held for unit in units])
        return self.only(~chosen), self.only(chosen)


def report_left_out(reasons: list[str]) -> None:
    for reason in reasons:
        log.warning("Left out %s", reason)
