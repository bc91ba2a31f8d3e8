"""Turning faces upright, and placing their landmarks well.

A detector is exact only on an upright face of a size that suits it. So each face is cut out at that size and looked
at twice more, the second time in a mirror. Where the two looks disagree or score low, the face may be turned, and
twelve angles are tried. Points are complex numbers here, so that one product both scales and turns them.
"""

import cmath
import math
from abc import abstractmethod
from dataclasses import dataclass, replace

import cv2
import numpy as np

from facekit.core.alignment import TEMPLATE, cut_out
from facekit.core.face import Face
from facekit.core.image import LazyPhoto, resize
from facekit.inference.detectors.base import NO_ROWS, SCORE, Detector, suppress

# A patch's side and the size of the face in it: for landmarks, and for trying angles.
CLOSE, COARSE = (96, 68), (64, 40)
ANGLES = np.arange(12) * math.tau / 12
MOST_LOOKS, SETTLED_TILT = 5, math.radians(9)
# As a share of the face's size. Looks at an upright face agree to about 0.02, and at an inverted one to 0.09.
SURE_SPREAD = 0.06
# Smaller faces are of no use to a recogniser, and crowds have hundreds.
SMALLEST = 20
# A candidate that the first look did not believe may be a turned face, if it is this large.
SMALLEST_CANDIDATE, MOST_CANDIDATES = 32, 4
GLANCE_SIDE = 256
_MIRRORED = [1, 0, 2, 4, 3]
_UPRIGHT = (TEMPLATE - TEMPLATE.mean(0)) @ [1, 1j]


@dataclass(frozen=True)
class _Sighting:
    """A face as one look saw it, in the photo's coordinates."""

    centre: complex
    # Width and height of its box when it is upright.
    extent: tuple[float, float]
    tilt: float
    points: np.ndarray
    score: float
    # How far two looks were apart. Infinite until there have been two.
    spread: float = math.inf

    @property
    def size(self) -> float:
        return math.sqrt(max(self.extent[0] * self.extent[1], 1))

    @property
    def quarter_turns(self) -> int:
        return round(self.tilt / (math.pi / 2)) % 4

    def is_cut_by(self, photo: LazyPhoto) -> bool:
        x, y = self.centre.real, self.centre.imag
        return min(x, y, photo.width - x, photo.height - y) < 0.55 * self.size

    def row(self) -> np.ndarray:
        """The box is that of the ellipse that the face fills."""
        (width, height), cos, sin = self.extent, math.cos(self.tilt), math.sin(self.tilt)
        half = complex(math.hypot(width * cos, height * sin), math.hypot(width * sin, height * cos)) / 2
        corners = np.array([self.centre - half, self.centre + half])
        return np.concatenate([corners.view(float), [self.score], self.points.view(float)])


class UprightDetector(Detector):
    overlap: float
    # The true tilt over that of the landmarks. A detector that learned from upright faces understates it.
    tilt_gain = 1.0

    @abstractmethod
    def examine(self, patches: list[np.ndarray], face_size: int) -> list[np.ndarray]:
        """The rows, however unsure, of each square patch that has a face of about this size in its middle."""

    def survey(self, photo: LazyPhoto) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and candidates that scored too low to be among them."""
        return self.rows(photo), NO_ROWS

    def glance(self, pixels: np.ndarray) -> np.ndarray:
        """Rows and candidates in a small picture, at the least cost."""
        return self.rows(LazyPhoto(pixels))

    def detect(self, photo: LazyPhoto) -> list[Face]:
        rows, candidates = self.survey(photo)
        known = [self._settle(photo, x) if (x := self._sighting(row)).size >= SMALLEST else x for row in rows]
        anchor = max((x.size for x in known if self._is_sure(x)), default=0)

        def may_be_turned(face: _Sighting) -> bool:
            # Beside an upright face, one that the frame cuts is in doubt for that reason alone.
            return face.size >= SMALLEST and not (anchor and face.is_cut_by(photo))

        known = [self._best_angle(photo, x) if may_be_turned(x) else x for x in known]
        # Beside a sure face, a smaller candidate is far likelier to be background than a turned face.
        large = [x for x in map(self._sighting, candidates) if x.size > 0.8 * anchor and may_be_turned(x)]
        more = self._confirm(photo, large, known)
        if not any(self._is_sure(x) for x in known + more):
            more += self._confirm(photo, self._glances(photo), known + more)
        if believed := [x for x in known + more if self._is_sure(x)]:
            more += self._others_turned_alike(photo, max(believed, key=lambda x: x.size), known + more)
        rows = np.array([*map(self._placed, rows, known), *(x.row() for x in more)]).reshape(-1, 15)
        rows = suppress(rows, self.overlap) if more else rows
        return sorted(map(Face.from_row, rows), key=lambda face: -face.size)

    @property
    def sure_score(self) -> float:
        """What an upright face scores in a close look, and an inverted one hardly ever."""
        return 0.63 + 0.37 * self.default_score

    def _is_sure(self, sighting: _Sighting) -> bool:
        return sighting.spread < SURE_SPREAD and sighting.score >= self.sure_score

    def _placed(self, row: np.ndarray, best: _Sighting) -> np.ndarray:
        """A face that is about upright keeps its box and score."""
        if math.cos(best.tilt) < math.cos(math.radians(25)) and best.score >= self.min_score:
            return best.row()
        return np.concatenate([row[: SCORE + 1], best.points.view(float)])

    def _confirm(self, photo: LazyPhoto, candidates: list[_Sighting], known: list[_Sighting]) -> list[_Sighting]:
        """The best of so many angles flatters anything, so a candidate must end up scoring well above the least."""
        tried, confirmed = [x for x in known if x.score >= self.min_score], []
        for candidate in sorted(candidates, key=lambda x: -x.score):
            if candidate.size >= SMALLEST_CANDIDATE and _is_new(candidate, tried):
                tried.append(candidate)
                best = self._best_angle(photo, replace(candidate, score=0.0))
                if (
                    best.score >= max(self.min_score, 0.5 + 0.5 * self.default_score)
                    and best.spread < 1.5 * SURE_SPREAD
                ):
                    confirmed.append(best)
                if len(tried) >= len(known) + MOST_CANDIDATES:
                    break
        return confirmed

    def _glances(self, photo: LazyPhoto) -> list[_Sighting]:
        """Candidates in a small copy of the photo, on each of its other three sides."""
        long, short = max(photo.width, photo.height), min(photo.width, photo.height)
        if short < SMALLEST_CANDIDATE:
            return []
        scale = min(GLANCE_SIDE / long, GLANCE_SIDE / 2 / short, 1)
        small = resize(photo.pixels(scale)[0], max(1, round(photo.width * scale)), max(1, round(photo.height * scale)))
        return [
            self._turned_back(row, turns, photo, scale)
            for turns in (1, 2, 3)
            for row in self.glance(np.ascontiguousarray(np.rot90(small, turns)))
        ]

    def _others_turned_alike(self, photo: LazyPhoto, largest: _Sighting, known: list[_Sighting]) -> list[_Sighting]:
        """If the largest face lies on its side, the photo may too. Search it again that way up."""
        if not (turns := largest.quarter_turns):
            return []
        rows = self.rows(LazyPhoto(np.rot90(photo.pixels()[0], turns)))
        others = [x for row in rows if _is_new(x := self._turned_back(row, turns, photo, 1), known)]
        return [replace(self._settle(photo, x), score=x.score) if x.size >= SMALLEST else x for x in others]

    def _turned_back(self, row: np.ndarray, turns: int, photo: LazyPhoto, scale: float) -> _Sighting:
        corner = [0, photo.width, complex(photo.width, photo.height), 1j * photo.height][turns]
        return self._sighting(row, corner, 1j**turns / scale)

    def _best_angle(self, photo: LazyPhoto, settled: _Sighting) -> _Sighting:
        if self._is_sure(settled):
            return settled
        looks = self._look_at(photo, [replace(settled, tilt=angle) for angle in ANGLES], COARSE)
        best = max(looks, key=lambda x: x.score)
        # Only a face that scores nearly well enough this small can end up doing so in a close look.
        if best.score < 0.8 * self.default_score or (settled.score and _is_steady(best, settled)):
            return settled
        turned = self._settle(photo, best)
        # Most faces are upright, so a blurred one that scores alike at every angle stays as it is.
        return (
            turned
            if turned.score > settled.score + 0.01 and turned.spread < max(settled.spread, SURE_SPREAD)
            else settled
        )

    def _settle(self, photo: LazyPhoto, first: _Sighting) -> _Sighting:
        """Look again, mirrored every other time, until the tilt has stayed twice. The result is those looks' mean."""
        before, last, steady = first, first, 0
        for count in range(MOST_LOOKS):
            (look,) = self._look_at(photo, [last], CLOSE, mirror=count % 2 == 1)
            if not look.score:
                return replace(first, score=0.0)
            steady = steady + 1 if _is_steady(look, last) else 0
            before, last = last, look
            if steady == 2:
                break
        spread = float(np.abs(last.points - before.points).mean()) / last.size
        return replace(
            last, points=(last.points + before.points) / 2, score=(last.score + before.score) / 2, spread=spread
        )

    def _look_at(
        self, photo: LazyPhoto, guesses: list[_Sighting], patch: tuple[int, int], mirror: bool = False
    ) -> list[_Sighting]:
        """What the detector makes of each guess, cut out and turned upright. The score is 0 if it sees no face."""
        side, face_size = patch
        middle = (side - 1) / 2 * (1 + 1j)
        steps = [cmath.rect(guess.size / face_size, guess.tilt) for guess in guesses]
        origins = [guess.centre - middle * step for guess, step in zip(guesses, steps, strict=True)]
        patches = [cut_out(photo, origin, step, (side, side)) for origin, step in zip(origins, steps, strict=True)]
        found = self.examine([cv2.flip(x, 1) for x in patches] if mirror else patches, face_size)
        looks = []
        for guess, rows, origin, step in zip(guesses, found, origins, steps, strict=True):
            rows = rows[np.abs(rows[:, :2] + rows[:, 2:4] - side).max(1) < 0.6 * face_size]
            if not len(rows):
                looks.append(replace(guess, score=0.0))
                continue
            # Several cells see each face, and their mean is more exact than the surest one.
            weights = rows[:, SCORE].astype(float) ** 8 + 1e-30
            row = weights @ rows / weights.sum()
            row[SCORE] = rows[:, SCORE].max()
            if mirror:
                row[[0, 2]] = side - 1 - row[[2, 0]]
                row[SCORE + 1 :] = (row[SCORE + 1 :].reshape(5, 2)[_MIRRORED] * [-1, 1] + [side - 1, 0]).ravel()
            looks.append(self._sighting(row, origin, step))
        return looks

    def _sighting(self, row: np.ndarray, origin: complex = 0, step: complex = 1) -> _Sighting:
        """From a row in a picture whose pixel z lies at `origin + step * z` in the photo."""
        x1, y1, x2, y2, score = row[: SCORE + 1].tolist()
        points = row[SCORE + 1 :].astype(float).view(complex)
        tilt = cmath.phase(np.vdot(_UPRIGHT, points))
        return _Sighting(
            origin + step * complex(x1 + x2, y1 + y2) / 2,
            ((x2 - x1) * abs(step), (y2 - y1) * abs(step)),
            cmath.phase(step) + self.tilt_gain * tilt,
            origin + step * points,
            score,
        )


def _is_steady(look: _Sighting, last: _Sighting) -> bool:
    return math.cos(look.tilt - last.tilt) > math.cos(SETTLED_TILT)


def _is_new(candidate: _Sighting, known: list[_Sighting]) -> bool:
    return all(abs(candidate.centre - x.centre) > max(candidate.size, x.size) / 3 for x in known)
