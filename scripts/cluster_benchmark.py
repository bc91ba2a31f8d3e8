"""Clustering: pairwise precision and recall on labelled embeddings, or time and memory on synthetic ones.

A file is one from `facekit embed` with one face a photo. A photo's person is its name up to the last underscore, as in
CelebA and LFW. Photos that `--photos` holds and the file lacks count as people of their own, which costs recall.
"""

import argparse
import time
import tracemalloc

import numpy as np

from facekit.core.cache import cpu_name
from facekit.gallery.clustering.merging import cluster_embeddings


def pairs(labels):
    counts = np.unique(labels, return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def measure(name, embeddings, people, usable=slice(None)):
    tracemalloc.start()
    start, labels = time.perf_counter(), len(people) + np.arange(len(people))
    labels[usable] = cluster_embeddings(embeddings[usable])
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    right = pairs(labels * len(people) + np.unique(people, return_inverse=True)[1])
    quality = f"{right / pairs(labels):.3f} | {right / pairs(people):.3f}"
    print(f"| {name} | {len(people):,} | {quality} | {seconds:.1f} | {peak / 1e6:.0f} |", flush=True)


def synthetic(count, dimension=128):
    """Five faces a person, at a mean similarity of 0.6. Evenly spread people are the hardest case for the search."""
    random = np.random.default_rng(0)
    people = random.permutation(count) // 5
    rows = random.standard_normal((count // 5 + 1, dimension), np.float32)[people]
    rows += 0.816 * random.standard_normal(rows.shape, np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows, people


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--synthetic", type=int, nargs="+", default=[], metavar="COUNT")
    options = parser.parse_args()
    print(f"{cpu_name()}\n\n| Set | Faces | Precision | Recall | Seconds | MB |\n" + "|---" * 6 + "|")
    for count in options.synthetic:
        measure("synthetic", *synthetic(count))
