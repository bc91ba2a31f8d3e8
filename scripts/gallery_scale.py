"""Large galleries: who is still named among 100,000 faces, and what another process's enrolment costs a search.

    python scripts/gallery_scale.py names MODEL LFW.npz OTHERS.npz...
    python scripts/gallery_scale.py time MODEL GALLERY

The .npz files have `paths` and `embeddings`, with one face a photo, in folders by person for LFW.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from facekit import Gallery, Pipeline

job, model, *files = sys.argv[1:]
pipeline = Pipeline(model)


def names():
    """Every second LFW person is enrolled from one photo, and the others' faces fill the gallery."""
    lfw, *others = map(np.load, files)
    rows, people = lfw["embeddings"], np.array([Path(path).parent.name for path in lfw["paths"]])
    enrolled = np.unique(people, return_index=True)[1][::2]
    filler = np.concatenate([x["embeddings"] for x in others])[: 100_000 - len(enrolled)]
    probes = np.setdiff1d(np.arange(len(rows)), enrolled)
    with tempfile.TemporaryDirectory() as folder, Gallery(Path(folder, "gallery"), pipeline) as gallery:
        gallery.add_embeddings([*people[enrolled], *map(str, range(len(filler)))], np.r_[rows[enrolled], filler])
        given = np.array([match.name or "" for match in gallery.search(rows[probes])])
        print(gallery.describe_threshold())
    known, right = np.isin(people[probes], people[enrolled]), given == people[probes]
    by_person = np.mean([right[people[probes] == person].mean() for person in set(people[probes][known])])
    print(
        f"Named: {right[known].mean():.1%} of {known.sum():,} photos, or {by_person:.1%} with each person counted once"
    )
    print(f"Strangers named: {np.mean(given[~known] != ''):.2%} of {(~known).sum():,}")


def random_faces(count):
    rows = np.random.default_rng().normal(size=(count, pipeline.embedder.dimension)).astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def milliseconds(gallery, count):
    queries, start = random_faces(count), time.perf_counter()
    gallery.search(queries)
    return 1000 * (time.perf_counter() - start)


def add():
    with Gallery(files[0], pipeline) as gallery:
        gallery.add_embeddings([str(time.time())], random_faces(1))


def timing():
    with Gallery(files[0], pipeline) as gallery:
        if not gallery.people():
            gallery.add_embeddings(map(str, range(1_000_000)), random_faces(1_000_000))
        print(f"First search: {milliseconds(gallery, 1):.0f} ms")
        plain, after = [], []
        for _ in range(7):
            subprocess.run([sys.executable, __file__, "add", model, files[0]], check=True)
            after.append(milliseconds(gallery, 1))
            plain.append(milliseconds(gallery, 1))
        print(f"A search: {statistics.median(plain):.1f} ms")
        print(f"After another process enrolled: {statistics.median(after):.1f} ms")
        print(f"32 faces at once: {milliseconds(gallery, 32) / 32:.1f} ms each")


{"names": names, "add": add, "time": timing}[job]()
