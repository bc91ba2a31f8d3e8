"""Whether two forms of a model give the same outputs."""

from collections.abc import Sequence

import numpy as np

# The least agreement between two forms that differ only by float rounding.
EXACT = 0.9999


def agreement(expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> float:
    """The agreement of the output that agrees least, on the picture where it agrees least. 1 is exact.

    Each is `1 - |found - expected|² / (2 |expected|²)`. For vectors of one length that is their cosine, and unlike the
    cosine it also falls when an output is scaled. Outputs are judged apart, because a detector's boxes and landmarks
    are far larger than its scores. The first axis of every array is the picture.
    """
    if [np.shape(output) for output in expected] != [np.shape(output) for output in found]:
        return -np.inf
    least = 1.0
    for pair in zip(expected, found, strict=True):
        wanted, given = (np.asarray(output, np.float64).reshape(len(output), -1) for output in pair)
        error = np.square(given - wanted).sum(1) / (2 * np.square(wanted).sum(1) + 1e-30)
        least = min(least, 1 - error.max()) if np.isfinite(error).all() else -np.inf
    return float(least)
