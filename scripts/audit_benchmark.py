"""How many planted label errors `audit` finds, and what else it reports."""

import argparse
from collections import Counter

import labelled_embeddings
import numpy as np

from facekit.core.face import Face
from facekit.evaluation.strangers import USUAL_SPREAD
from facekit.jobs.audit.findings import Findings
from facekit.jobs.audit.reading import Subjects

SPOILED, SPLIT = 0.02, 10


def spoil(people, random):
    """Half the photos of ten people get a new name. Then 2% of the photos get the name of another person at random."""
    names, counts = np.unique(people, return_counts=True)
    given, split = people.astype(object), random.choice(names[counts > 1], SPLIT, replace=False)
    for name in split:
        photos = random.permutation(np.flatnonzero(people == name))
        given[photos[: len(photos) // 2]] = f"{name} again"
    moved = random.choice(np.flatnonzero(~np.isin(people, split)), round(SPOILED * len(people)), replace=False)
    for photo in moved:
        given[photo] = str(random.choice(names[names != people[photo]]))
    return given.tolist(), moved, split


def audit(photos, people, embeddings):
    subjects = Subjects(photos.tolist(), list(people), [Face.unplaced()] * len(people), embeddings, [])
    return Findings.of(subjects, None, USUAL_SPREAD).to_json()


def trial(photos, people, embeddings, seed):
    given, moved, split = spoil(people, np.random.default_rng(seed))
    found, planted = audit(photos, given, embeddings), set(photos[moved])
    wrong, undecided = ({x["path"] for x in found["wrong_folder"] if x["undecided"] == kind} for kind in (False, True))
    sure, possible = ({tuple(x["names"]) for x in found["same_person"] if x["sure"] == kind} for kind in (True, False))
    spoiled_folders, halves = {given[x] for x in moved}, {(name, f"{name} again") for name in split}
    owner = dict(zip(photos, given, strict=True))
    companions = {x for x in undecided - planted if owner[x] in spoiled_folders}
    return Counter(
        {
            "photos moved": len(planted),
            "  named": len(planted & wrong),
            "  named with the rest of a folder that has no majority": len(planted & undecided),
            "right photos in such folders": len(companions),
            "other photos reported": len((wrong | undecided) - planted - companions),
            "people split": len(split),
            "  found as sure": len(halves & sure),
            "  found as possible": len(halves & possible),
            "other pairs of names reported as sure": len(sure - halves),
            "other pairs of names reported as possible": len(possible - halves),
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", metavar="FILE.npz", help="of LFW, with one face a photo")
    parser.add_argument("--trials", type=int, default=5)
    options = parser.parse_args()
    data, total = labelled_embeddings.load(options.embeddings)[:3], Counter()
    untouched = audit(*data)
    print("As published:", {kind: len(found) for kind, found in untouched.items() if isinstance(found, list)})
    for found in untouched["duplicates"]:
        if len(set(found["names"])) > 1:
            print("  one picture:", *found["paths"])
    for seed in range(options.trials):
        total.update(trial(*data, seed))
    print(f"Mean of {options.trials} trials:")
    for kind, count in total.items():
        print(f"{count / options.trials:8.1f} {kind}")
