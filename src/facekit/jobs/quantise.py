"""`facekit export --int8`."""

import tempfile
from dataclasses import replace
from pathlib import Path

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.data.crop_sets import Cropper
from facekit.data.photo_set import PhotoSet
from facekit.evaluation.comparison import Comparison, calibrate_child, compare
from facekit.evaluation.protocols import images_of
from facekit.inference.embedder import Embedder
from facekit.inference.pipeline import Pipeline
from facekit.runtime.model_file import ModelFile
from facekit.runtime.quantisation import quantise

CALIBRATION_PHOTOS = 256


def run(
    parent: ModelFile,
    images: PathLike,
    out: PathLike,
    pipeline: Pipeline,
    aligned: bool | None,
    min_agreement: float,
) -> Comparison:
    with tempfile.TemporaryDirectory() as folder:
        cropper = Cropper(parent.card.crop_size, Path(folder), lambda: pipeline, aligned)
        # Ranges need few photos, and a threshold needs many.
        rest, tuning, final = cropper.set_aside(cropper.usable(PhotoSet.find(images)), 0.7, None)
        spread_out = list(rest.images[:: max(1, len(rest) // CALIBRATION_PHOTOS)][:CALIBRATION_PHOTOS])
        child = quantise(parent, spread_out, Path(out).stem)
        # Judged in int8, whichever precision turns out fastest here.
        in_int8 = replace(pipeline.compute, precision="int8")
        crops = images_of(tuning)
        before, after = (
            Embedder(parent, pipeline.compute).embed_all(crops),
            Embedder(child, in_int8).embed_all(crops),
        )
        if (agreement := float((before * after).sum(1).mean())) < min_agreement:
            raise FacekitError(
                f"{parent.source}: int8 moves its embeddings too far (cosine {agreement:.3f}, below "
                f"{min_agreement}), so nothing was written; --min-agreement sets the bar"
            )
        child = calibrate_child(parent, child, tuning, in_int8)
        child.save(out)
        return compare(parent, ModelFile.open(out), final, pipeline.compute)
