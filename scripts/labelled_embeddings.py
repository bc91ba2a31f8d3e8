"""Embeddings of CelebA or LFW from `facekit embed`, whose file names are a person, an underscore and a number."""

from pathlib import Path

import numpy as np


def load(file):
    """Each photo's name, person, embedding and quality. Of several faces in a photo, the file's first is taken."""
    with np.load(file) as arrays:
        paths, first = np.unique(arrays["paths"], return_index=True)
        embeddings = arrays["embeddings"][first].astype(np.float32)
        qualities = arrays["qualities"][first] if "qualities" in arrays else np.ones(len(paths))
    names = np.array([Path(path).stem for path in paths])
    return names, np.array([name.rpartition("_")[0] for name in names]), embeddings, qualities


def for_tuning(people):
    """The CelebA people on whom the settings of `cluster` and `audit` were chosen."""
    return np.array([person.isdigit() and int(person) % 3 == 0 for person in people])
