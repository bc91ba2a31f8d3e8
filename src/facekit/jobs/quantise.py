"""`facekit export --int8`."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from facekit.core.card import RECOGNITION
from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.data.crop_sets import Cropper
from facekit.data.photo_set import PhotoSet
from facekit.evaluation.comparison import Comparison, compare
from facekit.evaluation.inheritance import calibrate_child
from facekit.evaluation.protocols import images_of
from facekit.inference.embedder import Embedder
from facekit.inference.pipeline import Pipeline
from facekit.runtime.model_file import ModelFile
from facekit.runtime.optimising import optimise
from facekit.runtime.quantisation import Quantised, quantise

CALIBRATION_PHOTOS = 256


@dataclass(frozen=True)
class Result:
    comparison: Comparison
    quantised: Quantised
    # With `--for`: the milliseconds that the parent's and the child's fastest forms take in that runtime.
    target: str | None = None
    target_ms: tuple[float, ...] = ()

    def to_json(self) -> dict[str, Any]:
        parent, child = self.comparison.facts
        child = child | {"float_layers": self.quantised.in_floats}
        if self.target:
            parent, child = (
                facts | {"target": self.target, "target_ms": time}
                for facts, time in zip((parent, child), self.target_ms, strict=True)
            )
        return {"parent": parent, "child": child}

    def __str__(self) -> str:
        rounded, in_floats = len(self.quantised.rounded), len(self.quantised.in_floats)
        lines = [str(self.comparison), f"{rounded} of its {rounded + in_floats} layers are in int8."]
        if self.comparison.facts[1]["precision"] != "int8":
            lines.append("int8 is not faster on this CPU, so here the file runs in floats.")
        if self.target:
            floats, int8 = self.target_ms
            lines.append(f"In {self.target} by itself, int8 takes {int8:.2f} ms and floats take {floats:.2f} ms.")
        else:
            lines.append("Those times are facekit's. To run the file without facekit, export it with --for.")
        return "\n".join(lines)


def run(
    parent: ModelFile,
    images: PathLike,
    out: PathLike,
    pipeline: Pipeline,
    aligned: bool | None,
    min_agreement: float,
    target: str | None = None,
) -> Result:
    if parent.card.task != RECOGNITION:
        raise FacekitError(f"{parent.source}: is a detector; `facekit prune` with int8=true quantises those")
    # The child is judged in int8, whichever precision turns out fastest here.
    fastest, in_int8 = (replace(pipeline.compute, precision=precision) for precision in (None, "int8"))
    with tempfile.TemporaryDirectory() as folder:
        cropper = Cropper(parent.card.crop_size, Path(folder), lambda: pipeline, aligned)
        # Ranges need few photos, and a threshold needs many.
        rest, tuning, final = cropper.set_aside(cropper.usable(PhotoSet.find(images)), 0.7, None)
        spread_out = list(rest.images[:: max(1, len(rest) // CALIBRATION_PHOTOS)][:CALIBRATION_PHOTOS])
        # Half of the error that is allowed, since other photos will judge it.
        quantised = quantise(parent, spread_out, Path(out).stem, aim=(1 + min_agreement) / 2)
        child, times = quantised.model, tuple[float, ...]()
        if target:
            child, times = _for_target(parent, child, target, fastest.threads)
        crops = images_of(tuning)
        crops = crops[:: max(1, len(crops) // CALIBRATION_PHOTOS)]
        before, after = Embedder(parent, fastest).embed_all(crops), Embedder(child, in_int8).embed_all(crops)
        if (agreement := float((before * after).sum(1).mean())) < min_agreement:
            raise FacekitError(
                f"{parent.source}: int8 moves its embeddings too far (cosine {agreement:.3f}, below "
                f"{min_agreement}), so nothing was written; --min-agreement sets the bar"
            )
        calibrate_child(parent, child, tuning, in_int8).save(out)
        return Result(compare(parent, ModelFile.open(out), final, fastest), quantised, target, times)


def _for_target(parent: ModelFile, child: ModelFile, target: str, threads: int) -> tuple[ModelFile, tuple[float, ...]]:
    floats, int8 = (optimise(model, target, threads) for model in (parent, child))
    if floats.threads != int8.threads:
        # The machine was busy for one of them, which was therefore timed on one thread.
        floats, int8 = (optimise(model, target, 1) for model in (parent, child))
    if int8.after_ms >= floats.after_ms:
        raise FacekitError(
            f"{parent.source}: in {target} on this CPU, int8 takes {int8.after_ms:.2f} ms and floats take "
            f"{floats.after_ms:.2f} ms, so nothing was written; leave out --int8"
        )
    return int8.model.with_card(lineage=()), (floats.after_ms, int8.after_ms)
