"""Which photos and names of a labelled set are wrong.

Calibration only has to leave out suspect pairs of names. Cleaning a set takes a verdict on every photo, so this
judges each against its whole folder, by the same bars.
"""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from facekit.core.neighbours import components, nearest_pairs, pair_products, sum_by
from facekit.evaluation.impostors import Impostors, spread_over_people
from facekit.evaluation.label_errors import Bars
from facekit.evaluation.strangers import measure_strangers

# The chance that a person has a lookalike in the set who passes for them: for a sure finding, and for a possible one.
SURE, POSSIBLE = 0.002, 0.03
# The bars are measured on one photo each of at most this many people, and only if there are at least that many.
MOST_PEOPLE, LEAST_PEOPLE = 1400, 50
NEIGHBOURS = 8
# Who a large folder is about is told from this many of its photos.
FOLDER_SAMPLE = 200
# A photo that passes for its own person is still misplaced if it is this much more like another.
BETTER_BY = 0.2
# Averaging over photos steadies strangers' scores, so the bar falls with this power of the mean vectors' lengths.
STEADYING = 0.5


@dataclass(frozen=True)
class Misplaced:
    photo: int
    # Its mean similarity to the person whose folder it is in.
    similarity: float
    # The person whom it shows, if that is clear.
    home: int | None = None
    # The folder has no majority, so this photo may be the right one.
    undecided: bool = False


@dataclass(frozen=True)
class SamePerson:
    people: tuple[int, int]
    # The mean over all pairs of their photos.
    similarity: float
    # If not, they may only be lookalikes.
    sure: bool = False


def bars_for(embeddings: np.ndarray, labels: np.ndarray, expected: float, risk: float) -> Bars:
    """`expected` is the spread of strangers' scores as far as it is known, on which a set of few people relies."""
    people = int(labels.max()) + 1
    rate = risk / max(people, 200)
    if people < LEAST_PEOPLE:
        strangers = measure_strangers(embeddings, expected)
        return Bars.expected(float(strangers.levels.mean()), strangers.spread, rate)
    few = spread_over_people(labels, min(people, MOST_PEOPLE))
    return Bars.measured(Impostors.of(embeddings[few], embeddings[few], labels[few]), rate)


def find_copies(embeddings: np.ndarray, bars: Bars) -> list[np.ndarray]:
    """Groups of photos that are one picture, also if it was resized or saved again."""
    groups = components(*nearest_pairs(embeddings, NEIGHBOURS, bars.copy), len(embeddings))
    # Many copies of two versions of a picture can fill each other's lists of neighbours.
    heads = embeddings[np.unique(groups, return_index=True)[1][several := np.bincount(groups) > 1]]
    numbers = np.flatnonzero(several)
    first, second = nearest_pairs(heads, NEIGHBOURS, bars.copy)
    groups = components(numbers[first], numbers[second], len(several))[groups]
    return [photos for photos in members(groups) if len(photos) > 1]


def find_misplaced(embeddings: np.ndarray, labels: np.ndarray, bars: Bars) -> list[Misplaced]:
    fits, belongs, _ = _fits(embeddings, labels, bars)
    means, doubtful = person_means(embeddings, labels, belongs), np.flatnonzero(~belongs | (fits < bars.beyond))
    found: dict[int, Misplaced] = {}
    for person, query, similarity, _ in _matches(np.concatenate([means, embeddings[doubtful]]), bars.beyond):
        if person < len(means) <= query:
            photo = int(doubtful[query - len(means)])
            if person != labels[photo] and (not belongs[photo] or similarity > fits[photo] + BETTER_BY):
                found.setdefault(photo, Misplaced(photo, float(fits[photo]), person))
    # With those gone, a folder that was evenly divided may have a majority.
    rest = np.setdiff1d(np.arange(len(labels)), list(found))
    fits, belongs, undecided = _fits(embeddings, labels, bars, rest)
    homeless = [Misplaced(x, float(fits[x]), None, bool(undecided[x])) for x in rest[~belongs[rest]].tolist()]
    return sorted([*found.values(), *homeless], key=lambda x: (x.home is None, x.undecided, labels[x.photo]))


def find_same_people(embeddings: np.ndarray, labels: np.ndarray, bars: Bars, possible: Bars) -> list[SamePerson]:
    """Pairs of names, the lower number first and the surest pair first. Leave misplaced photos out beforehand."""
    matches = _matches(person_means(embeddings, labels), possible.beyond)
    return [SamePerson((a, b), similarity, score >= bars.beyond) for a, b, similarity, score in matches]


def members(groups: np.ndarray) -> list[np.ndarray]:
    """The places of each number from 0 up."""
    return np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])


def _fits(
    embeddings: np.ndarray, labels: np.ndarray, bars: Bars, among: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each photo's mean similarity to its folder's majority, whether it belongs, and whether there is no majority."""
    among = np.arange(len(labels)) if among is None else among
    fits, belongs, undecided = np.ones(len(labels)), np.ones(len(labels), bool), np.zeros(len(labels), bool)
    for photos in (among[x] for x in members(labels[among]) if len(x) > 1):
        rows, step = embeddings[photos], -(-len(photos) // FOLDER_SAMPLE)
        distances = squareform(1 - rows[::step] @ rows[::step].T, checks=False).clip(0)
        groups = fcluster(linkage(distances, "average"), 1 - bars.ordinary, "distance")
        sizes, majority = np.bincount(groups), np.zeros(len(photos), bool)
        divided = np.count_nonzero(sizes == sizes.max()) > 1
        majority[::step] = divided | (groups == sizes.argmax())
        fits[photos] = (rows @ rows[majority].sum(0) - majority) / (majority.sum() - majority)
        belongs[photos], undecided[photos] = (fits[photos] >= bars.ordinary) & (not divided), divided
    return fits, belongs, undecided


def person_means(embeddings: np.ndarray, labels: np.ndarray, chosen: np.ndarray | None = None) -> np.ndarray:
    """Each person's mean vector over the chosen photos; zeros for one who has none."""
    count, chosen = labels.max(initial=-1) + 1, np.ones(len(labels), bool) if chosen is None else chosen
    sums = sum_by(np.where(chosen, labels, count), embeddings, count + 1)[:count]
    return sums / np.bincount(labels[chosen], minlength=count).clip(1)[:, None].astype(np.float32)


def _matches(means: np.ndarray, bar: float) -> list[tuple[int, int, float, float]]:
    """The pairs of rows that pass the bar, the best first: lower row, higher row, similarity, and score for the bar."""
    scaled = means / np.linalg.norm(means, axis=1, keepdims=True).clip(1e-6) ** STEADYING
    first, second = np.unique(np.sort(nearest_pairs(scaled, NEIGHBOURS, bar), axis=0), axis=1)
    columns = first, second, pair_products(means, first, second), pair_products(scaled, first, second)
    return sorted(zip(*(column.tolist() for column in columns), strict=True), key=lambda match: -match[3])
