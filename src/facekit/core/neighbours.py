"""Each vector's nearest neighbours among the rest, at a bounded cost for each vector."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

# Vectors are sorted into cells of about this size, and each is compared with the members of its nearest cells.
CELL, PROBES = 512, 24
_LARGEST_CELL = 4 * CELL
_TRAINING_ROWS_PER_CELL, _TRAINING_ROUNDS = 48, 4
_BLOCK = 2048


def nearest_pairs(vectors: np.ndarray, count: int, least: float) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of each row with its `count` nearest, by a dot product above `least`. A pair may come both ways.

    Exact up to CELL * PROBES rows. Beyond that, the further apart two rows are, the likelier they are missed.
    """
    scores = np.full((len(vectors), count), least, np.float32)
    partners = np.full((len(vectors), count), -1, np.int32)
    to_beat = scores[:, 0].copy()
    for members, visitors in _visits(vectors):
        inside = vectors[members].T
        for start in range(0, len(visitors), _BLOCK):
            rows = visitors[start : start + _BLOCK]
            block = vectors[rows] @ inside
            own = np.searchsorted(members, rows).clip(max=len(members) - 1)
            at_home = members[own] == rows
            block[at_home, own[at_home]] = -np.inf
            # Few rows have any neighbour in a given cell, so taking maxima in turn is far cheaper than sorting.
            while len(rows):
                columns = block.argmax(1)
                found = block[np.arange(len(rows)), columns]
                better = found > to_beat[rows]
                rows, columns, found, block = rows[better], columns[better], found[better], block[better]
                slots = scores[rows].argmin(1)
                scores[rows, slots], partners[rows, slots] = found, members[columns]
                to_beat[rows] = scores[rows].min(1)
                block[np.arange(len(rows)), columns] = -np.inf
    rows, slots = np.nonzero(partners >= 0)
    return rows.astype(np.int32), partners[rows, slots]


def pair_products(vectors: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    products = np.empty(len(first), np.float32)
    for start in range(0, len(first), _BLOCK):
        part = slice(start, start + _BLOCK)
        products[part] = np.einsum("ij,ij->i", vectors[first[part]], vectors[second[part]])
    return products


def sum_by(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The sum of the rows in each of `count` groups."""
    ones = np.ones(len(groups), values.dtype)
    return sparse.csr_array((ones, (groups, np.arange(len(groups)))), (count, len(groups))) @ values


def components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """A group's number for each of `count` things, of which these pairs go together."""
    links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(links, directed=False)[1]


def _visits(vectors: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each cell's members, in rising order, and the rows to compare with them."""
    everyone = np.arange(len(vectors))
    if len(vectors) <= CELL * PROBES:
        yield from ((everyone[start : start + CELL], everyone) for start in everyone[::CELL])
        return
    centres = _centres(vectors, len(vectors) // CELL)
    home, probed = np.empty(len(vectors), np.int32), np.empty((len(vectors), PROBES), np.int32)
    for start in range(0, len(vectors), _BLOCK):
        part = slice(start, start + _BLOCK)
        distances = -(vectors[part] @ centres.T)
        home[part], probed[part] = distances.argmin(1), np.argpartition(distances, PROBES - 1)[:, :PROBES]
    visits = sparse.csr_array(
        (np.ones(probed.size, bool), probed.ravel(), np.arange(0, probed.size + 1, PROBES, dtype=np.int32)),
        (len(vectors), len(centres)),
    ).tocsc()
    for cell, visitors in enumerate(np.split(visits.indices, visits.indptr[1:-1])):
        members = visitors[home[visitors] == cell]
        # Thousands of copies of one photo share a cell, and would each be compared with all.
        parts = -(-len(members) // _LARGEST_CELL)
        for number in range(parts):
            if len(chosen := members[members % parts == number]):
                yield chosen, visitors[visitors % parts == number]


def _centres(vectors: np.ndarray, count: int) -> np.ndarray:
    """Spherical k-means, on a sample."""
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[: count * _TRAINING_ROWS_PER_CELL]]
    centres = sample[:count]
    for _ in range(_TRAINING_ROUNDS):
        blocks = np.split(sample, range(_BLOCK, len(sample), _BLOCK))
        centres = sum_by(np.concatenate([(block @ centres.T).argmax(1) for block in blocks]), sample, count)
        centres /= np.linalg.norm(centres, axis=1, keepdims=True).clip(1e-9)
    return centres
