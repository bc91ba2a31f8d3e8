"""The calibration of a zoo entry, as JSON for catalogue.json. It holds figures only, and no crowds.

    python scripts/shipped_thresholds.py MODEL CELEBA "on 9,000 CelebA people"

CELEBA holds raw photos named `<person>_<n>.jpg`.
"""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from facekit import Pipeline
from facekit.core.folders import find_files
from facekit.evaluation.calibration import MAX_PHOTOS, calibrate_embeddings
from facekit.evaluation.impostors import spread_over_people
from facekit.evaluation.photo_calibration import Sample
from facekit.evaluation.subjects import CropSource

model, folder, origin = sys.argv[1:]
pipeline, photos = Pipeline(model), np.array(find_files([folder]))
people = np.array([int(Path(photo).name.split("_")[0]) for photo in photos])
chosen = spread_over_people(people, MAX_PHOTOS)
sample = Sample.of(pipeline.embedder, CropSource(pipeline, aligned=False), photos[chosen].tolist())
found = calibrate_embeddings(sample.embeddings, people[chosen][sample.places], learn=False)
print(json.dumps(asdict(replace(found.calibration, usual=sample.usual, origin=origin)), indent=2))
