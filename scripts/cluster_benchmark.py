"""Clustering: pairwise precision and recall on CelebA or LFW, and time and memory on those or on synthetic vectors.

A face that cannot be judged counts as a person of its own, which costs recall.
"""

import argparse
import time
import tracemalloc

import labelled_embeddings
import numpy as np

from facekit.core.cache import cpu_name
from facekit.core.card import RECOGNITION, ModelCard
from facekit.gallery.clustering.album import cluster_faces
from facekit.inference.quality import LEAST_QUALITY
from facekit.runtime.model_file import ModelFile

SMALL = 2500


def pairs(labels):
    counts = np.unique(labels, return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def measure(card, people, embeddings, qualities):
    usable, labels = qualities >= LEAST_QUALITY, len(people) + np.arange(len(people))
    embeddings, qualities = embeddings[usable], qualities[usable]
    tracemalloc.start()
    start = time.perf_counter()
    labels[usable] = cluster_faces(embeddings, qualities, card)
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    right = pairs(labels * len(people) + np.unique(people, return_inverse=True)[1])
    return len(people), right / pairs(labels), right / pairs(people), seconds, peak / 1e6


def show(name, *results):
    print("| {} | {:,.0f} | {:.3f} | {:.3f} | {:.1f} | {:.0f} |".format(name, *np.mean(results, 0)), flush=True)


def synthetic(count, dimension=128):
    """Five faces a person, at a mean similarity of 0.6, and people spread evenly."""
    random = np.random.default_rng(0)
    people = random.permutation(count) // 5
    rows = random.standard_normal((count // 5 + 1, dimension), np.float32)[people]
    rows += 0.816 * random.standard_normal(rows.shape, np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return people, rows, np.ones(count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FILE.npz", help="from `facekit embed`")
    parser.add_argument("--model", help="the recogniser that made them; without it, its card is not used")
    parser.add_argument("--synthetic", type=int, nargs="+", default=[], metavar="COUNT")
    options = parser.parse_args()
    card = ModelFile.open(options.model, RECOGNITION).card if options.model else ModelCard("unknown")
    print(f"{cpu_name()}\n\n| Set | Faces | Precision | Recall | Seconds | MB |\n" + "|---" * 6 + "|")
    for file in options.files:
        _, *data = labelled_embeddings.load(file)
        show(file, measure(card, *data))
        if len(others := np.flatnonzero(~labelled_embeddings.for_tuning(data[0]))) < len(data[0]):
            show("people not tuned on", measure(card, *(x[others] for x in data)))
            parts = others[: len(others) // SMALL * SMALL].reshape(-1, SMALL)
            results = [measure(card, *(x[part] for x in data)) for part in parts]
            show(f"mean of {len(parts)} parts of those", *results)
            print("Worst precision and recall of a part: {:.3f}, {:.3f}".format(*np.min(results, 0)[1:3]))
    for count in options.synthetic:
        show("synthetic", measure(card, *synthetic(count)))
