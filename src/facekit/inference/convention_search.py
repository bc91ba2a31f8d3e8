"""Finding out from a few faces, with no labels, how a recogniser wants its pixels.

Training makes an embedding steady against changes of light and pose, but only for inputs like those it trained on.
So a face is compared with changed copies of itself, and the convention under which they differ least is the model's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from facekit.runtime.conventions import USUAL, Convention

# From a model's input, [face, 3, height, width], to its embeddings.
Embed = Callable[[np.ndarray], np.ndarray]

MIN_PEOPLE = 5
CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda faces: faces,
    "darker": lambda faces: faces / 2,
    "paler": lambda faces: faces / 2 + 127.5,
    "mirrored": lambda faces: faces[:, :, ::-1],
    "shifted": lambda faces: np.roll(faces, faces.shape[1] // 37, (1, 2)),
}
# Unsteadiness is the log of how far a change moves a face, as a share of the distance to another face.
MAX_UNSTEADINESS = -2.0
MIN_ADVANTAGE = 0.05
# Drawn faces settle only gross cases: the stated scaling is above the first, and another is below the second.
BROKEN_WHEN_DRAWN, SOUND_WHEN_DRAWN = -1.1, -1.7
CONFIDENCE = 0.975
# Between conventions whose embeddings agree this well there is nothing to choose.
SAME_EMBEDDINGS = 0.995
SAME_PERSON = 0.5
# The mean colour and the contrast of the middle of a typical crop.
USUAL_COLOUR, USUAL_CONTRAST = (155, 117, 98), 37


@dataclass(frozen=True)
class Finding:
    best: Convention
    # Why `best` cannot be relied on; None if it can.
    doubt: str | None


class ConventionSearch:
    def __init__(self, embed: Embed, crops: np.ndarray) -> None:
        """`crops` are aligned faces: uint8 RGB, [face, height, width, 3]."""
        self._embed, self._faces = embed, _in_usual_light(crops)
        self._embeddings: dict[tuple[Convention, str], np.ndarray] = {}

    def find(self, scalings: Sequence[Convention] = USUAL, either_colour: bool = True) -> Finding:
        best = min(scalings, key=lambda convention: self._in_light(convention).mean())
        if not self._in_light(best).mean() < MAX_UNSTEADINESS:
            return Finding(best, "no scaling that was tried gives the steady embeddings of a trained recogniser")
        if (people := len(set(self._people(best)))) < MIN_PEOPLE:
            return Finding(best, f"it takes at least {MIN_PEOPLE} different people, and the model sees {people}")
        for rival in scalings:
            if not self._agree(best, rival) and not self._beats(best, rival, self._in_light):
                return Finding(best, f"`{best}` and `{rival}` do about equally well")
        return self.either(best, best.reversed()) if either_colour else Finding(best, None)

    def either(self, first: Convention, second: Convention) -> Finding:
        """Which of two colour orders is right."""

        def unsteadiness(convention: Convention) -> np.ndarray:
            # Reversing three means takes back part of the blue, so each order is tried with both sets of numbers.
            return np.mean([self._in_all(replace(numbers, colour=convention.colour)) for numbers in (first, second)], 0)

        if self._agree(first, second) or self._beats(first, second, unsteadiness):
            return Finding(first, None)
        if self._beats(second, first, unsteadiness):
            return Finding(second, None)
        return Finding(first, f"`{first}` and `{second}` do about equally well")

    def clearly_better_than(self, stated: Convention) -> Convention | None:
        """A usual convention that these faces prefer beyond doubt, if there is one."""
        best = self.find([usual.in_order(stated.colour) for usual in USUAL]).best
        scaling = best.in_order(stated.colour)
        if not self._in_light(best).mean() < MAX_UNSTEADINESS:
            return None
        if not self._agree(scaling, stated) and self._beats(scaling, stated, self._in_light):
            return best
        order = self.either(stated, stated.reversed()).best
        return None if order == stated else order

    def is_broken(self, stated: Convention) -> bool:
        """Whether a scaling fails outright where a usual one works. Even drawn faces show that."""
        fails = bool(self._in_light(stated).mean() > BROKEN_WHEN_DRAWN)
        return fails and any(self._in_light(usual).mean() < SOUND_WHEN_DRAWN for usual in USUAL)

    def _beats(self, winner: Convention, loser: Convention, unsteadiness: Callable[[Convention], np.ndarray]) -> bool:
        """A paired t-test. One person's photos are not independent evidence, so each person counts once."""
        people = self._people(winner)
        by_face = unsteadiness(loser) - unsteadiness(winner)
        advantages = np.array([by_face[people == person].mean() for person in set(people)])
        if len(advantages) < MIN_PEOPLE:
            return False
        error = advantages.std(ddof=1) / np.sqrt(len(advantages))
        return bool(advantages.mean() > max(MIN_ADVANTAGE, stdtrit(len(advantages) - 1, CONFIDENCE) * error))

    def _in_light(self, convention: Convention) -> np.ndarray:
        """A wrong scaling puts a face near one end of what the model copes with, so the worse change counts most."""
        return np.log((self._moves(convention, "darker") + self._moves(convention, "paler")) / 2)

    def _in_all(self, convention: Convention) -> np.ndarray:
        """A blue face is merely unfamiliar, which makes its embedding a little less steady in several ways."""
        return np.log([self._moves(convention, change) for change in ("paler", "mirrored", "shifted")]).mean(0)

    def _moves(self, convention: Convention, change: str) -> np.ndarray:
        """For each face. Dividing by the distance to others unmasks a model that gives every face one embedding."""
        distances = (1 - self._of(convention, "none") @ self._of(convention, change).T).clip(1e-4)
        own = distances.diagonal()
        return own / ((distances.sum(1) - own) / (len(own) - 1))

    def _people(self, convention: Convention) -> np.ndarray:
        """For each face, the first one that looks like the same person."""
        vectors = self._of(convention, "none")
        return (vectors @ vectors.T > SAME_PERSON).argmax(1)

    def _agree(self, first: Convention, second: Convention) -> bool:
        return bool((self._of(first, "none") * self._of(second, "none")).sum(1).mean() >= SAME_EMBEDDINGS)

    def _of(self, convention: Convention, change: str) -> np.ndarray:
        if (convention, change) not in self._embeddings:
            raw = self._embed(convention.apply(CHANGES[change](self._faces))).reshape(len(self._faces), -1)
            # A scaling that is far too large may overflow, which then counts as one embedding for all.
            raw = raw.astype(np.float64) if np.isfinite(raw).all() else np.ones(raw.shape)
            self._embeddings[convention, change] = raw / np.linalg.norm(raw, axis=1, keepdims=True).clip(1e-30)
        return self._embeddings[convention, change]


def _in_usual_light(crops: np.ndarray) -> np.ndarray:
    """Dark or blue photos would otherwise favour whichever convention brightens them or makes them red."""
    height, width = crops.shape[1:3]
    middle = crops[:, height * 3 // 11 : height * 9 // 10, width // 4 : width * 3 // 4].astype(np.float32)
    gain = USUAL_CONTRAST / middle.mean(3, keepdims=True).std((1, 2), keepdims=True).clip(5)
    return ((crops - middle.mean((1, 2), keepdims=True)) * gain + np.array(USUAL_COLOUR, np.float32)).clip(0, 255)
