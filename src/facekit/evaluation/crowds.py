"""Finding the crowded parts of an embedding space, as means that give no one person away."""

import numpy as np

from facekit.core.calibration import CROWD_WEIGHT, Crowds

# Every mean is over at least this many people, each of whom counts once.
LEAST_PEOPLE = 20
FACES_A_CROWD, MOST_CROWDS, ROUNDS = 35, 128, 10


def learn_crowds(
    embeddings: np.ndarray, labels: np.ndarray, degraded: np.ndarray, degraded_labels: np.ndarray
) -> tuple[Crowds | None, np.ndarray | None]:
    """The crowds, and for each of `embeddings` the factor whose product with another face's is their threshold's rise.

    A face is near a mean partly because it is in it. New faces are not, so the factors leave each person's own out.
    """
    firsts = np.unique(labels, return_index=True)[1]
    rows, owners = np.concatenate([embeddings[firsts], degraded]), np.concatenate([labels[firsts], degraded_labels])
    count = min(len(rows) // FACES_A_CROWD, MOST_CROWDS)
    if count < 3:
        return None, None
    # A crowd that started from one face, or in which faces count towards their own place, would stay that face's twin.
    nearest = np.random.default_rng(0).permutation(len(rows)) % count
    for _ in range(ROUNDS):
        member_of = (nearest == np.arange(count)[:, None]).astype(np.float32)
        sums = member_of @ rows
        products, squares = rows @ sums.T, np.square(sums).sum(1)
        lengths = np.sqrt((squares - member_of.T * (2 * products - 1)).clip(1e-6))
        nearest = ((products - member_of.T) / np.maximum(lengths, 1)).argmax(1)
    # One face of each person in each crowd.
    members = np.unique(owners * count + nearest, return_index=True)[1]
    member_of = (nearest[members] == np.arange(count)[:, None]).astype(np.float32)
    sums, sizes = member_of @ rows[members], member_of.sum(1)
    if not (large := sizes >= LEAST_PEOPLE).any():
        return None, None
    totals, counts = embeddings @ sums.T, np.tile(sizes, (len(embeddings), 1))
    own = np.full((labels.max() + 1, count), -1)
    own[owners[members], nearest[members]] = members
    face, crowd = np.nonzero(own[labels] >= 0)
    totals[face, crowd] -= np.einsum("ij,ij->i", embeddings[face], rows[own[labels[face], crowd]])
    counts[face, crowd] -= 1
    nearness = (totals[:, large] / counts[:, large]).max(1)
    crowds = Crowds.of(sums[large] / sizes[large, None], ordinary_level(nearness))
    return crowds, np.sqrt(CROWD_WEIGHT * (nearness - crowds.level).clip(0))


def ordinary_level(nearness: np.ndarray) -> float:
    """One standard deviation above the median, taken from the lower half, which no crowd stretches."""
    low, median = np.quantile(nearness, [0.16, 0.5]).tolist()
    return 2 * median - low
