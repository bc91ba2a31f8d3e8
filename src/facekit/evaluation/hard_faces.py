"""What a child loses on turned, small and blurred faces, which an average over portraits hides."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from facekit.core.image import read_crop
from facekit.evaluation.degrading import blurred, shrunk
from facekit.evaluation.impostors import spread_over_people
from facekit.evaluation.pose import TURNED, asymmetry
from facekit.evaluation.protocols import PairSet, Unseen, images_of
from facekit.evaluation.table import HARD_KINDS
from facekit.evaluation.verification import Evaluation
from facekit.inference.embedder import Embedder

# Of each kind. Below the least, one photo would move a rate by more than five points.
LEAST_FACES, MOST_FACES = 20, 200
MOST_SEARCHED = 4000
# In pixels of a 112-pixel crop: the side that it is shrunk to, and the blur's standard deviation.
SMALL_SIDE, BLUR = 28, 2.5
RATES = (1e-4, 1e-3, 1e-2)


@dataclass(frozen=True)
class HardSet:
    # Places among the held-out photos.
    places: np.ndarray
    crops: list[np.ndarray]
    # Whether the crops are spoilt copies of those photos, and so need embedding.
    copied: bool
    # [pair, 2]: one of these crops, and the place of another photo of its person that is not turned.
    pairs: np.ndarray


def hard_sets(unseen: Unseen, size: tuple[int, int]) -> dict[str, HardSet]:
    """The kinds of which there are enough. Turned faces are real, since a child may have learned a made-up turn."""
    images = images_of(unseen)
    labels = np.arange(len(images))
    if isinstance(unseen, PairSet) and unseen.people:
        labels = np.unique(unseen.people, return_inverse=True)[1]
    mates = _mates(unseen, labels)
    usable = np.array([place for place in range(len(images)) if not mates or len(mates[place]) > 1])
    searched = usable[spread_over_people(labels[usable], MOST_SEARCHED)]
    turn = np.zeros(len(images))
    turn[searched] = [asymmetry(read_crop(images[place], size)) for place in searched]
    turned = np.argsort(-turn, kind="stable")[: min(MOST_FACES, int((turn >= TURNED).sum()))]
    ordinary = searched[turn[searched] < TURNED]
    ordinary = ordinary[spread_over_people(labels[ordinary], MOST_FACES)]

    def of(places: np.ndarray, crops: list[np.ndarray], copied: bool) -> HardSet:
        pairs = [(row, x) for row, place in enumerate(places) for x in mates.get(place, ()) if x != place]
        return HardSet(places, crops, copied, np.array([x for x in pairs if turn[x[1]] < TURNED], int).reshape(-1, 2))

    sharp = [read_crop(images[place], size) for place in ordinary]
    sets = {
        "turned": of(turned, [read_crop(images[place], size) for place in turned], False),
        "small": of(ordinary, [shrunk(crop, SMALL_SIDE / 112) for crop in sharp], True),
        "blurred": of(ordinary, [blurred(crop, BLUR) for crop in sharp], True),
    }
    return {kind: hard for kind, hard in sets.items() if len(hard.places) >= LEAST_FACES}


def _mates(unseen: Unseen, labels: np.ndarray) -> Mapping[int, set[int]]:
    """For each photo, those that are known to show its person, itself included. Empty without labels."""
    groups: dict[int, set[int]] = defaultdict(set)
    if not isinstance(unseen, PairSet):
        return groups
    for place, label in enumerate(labels.tolist()):
        groups[label].add(place)
    if not unseen.people:
        for a, b in unseen.pairs[unseen.same].tolist():
            groups[a].add(b)
            groups[b].add(a)
    return {place: groups[label] for place, label in enumerate(labels.tolist())}


def hard_figures(
    sets: Mapping[str, HardSet],
    embedders: Sequence[Embedder],
    embeddings: Sequence[np.ndarray],
    results: Sequence[Evaluation],
) -> list[dict[str, Any]]:
    """For the parent and the child, as JSON. Each model keeps the threshold that gives the rate on all the photos."""
    far = next((far for far in RATES if results and results[0].scores.supports(far)), None)
    figures: list[dict[str, Any]] = [{"far": far, "all": {"faces": len(rows)}} for rows in embeddings]
    figures[1]["all"]["agreement"] = agreement(*embeddings)
    for own, result in zip(figures, results, strict=False):
        own["all"] |= {"tar": result.scores.tar_at(far)} if far else {}
    for kind in HARD_KINDS:
        hard, answers = sets.get(kind), []
        for index, (own, embedder, rows) in enumerate(zip(figures, embedders, embeddings, strict=True)):
            own[kind] = hard and {"faces": len(hard.places)}
            if not hard:
                continue
            answers.append(embedder.embed_all(hard.crops) if hard.copied else rows[hard.places])
            if far and len(np.unique(hard.pairs[:, 0])) >= LEAST_FACES:
                scores = (answers[-1][hard.pairs[:, 0]] * rows[hard.pairs[:, 1]]).sum(1)
                tar = float(np.mean(scores >= results[index].scores.threshold_at(far)))
                own[kind] |= {"pairs": len(scores), "tar": tar}
        if hard:
            figures[1][kind]["agreement"] = agreement(*answers)
    return figures


def agreement(parent: np.ndarray, child: np.ndarray) -> float:
    return float(np.mean(np.sum(parent * child, axis=1)))


def main_measure(figures: Mapping[str, Any]) -> str:
    """The key of the most telling figure that a child has for its faces."""
    return next(key for key in ("ap", "tar", "agreement") if key in figures["all"])


def loss_in_words(parent: Mapping[str, Any], child: Mapping[str, Any]) -> str:
    key = main_measure(child)

    def change(kind: str) -> str:
        now = child[kind][key]
        return f"{now:.3f}" if key == "agreement" else f"{100 * (now - parent[kind][key]):+.1f}"

    measured = [kind for kind in HARD_KINDS if key in (child[kind] or ())]
    sentences = []
    if measured:
        subject = "Its cosine to the parent is" if key == "agreement" else f"Its {key.upper()} changes by"
        points = "" if key == "agreement" else " points"
        each = ", ".join(f"{change(kind)} on {kind} ones" for kind in measured)
        sentences.append(f"{subject} {change('all')}{points} on all faces, {each}.")
    if missing := [kind for kind in HARD_KINDS if kind not in measured]:
        paired = " with another photo of their person" * (key == "tar")
        sentences.append(
            f"The loss on {' or '.join(missing)} faces was not measured: it takes {LEAST_FACES} of them{paired}."
        )
    return " ".join(sentences)
