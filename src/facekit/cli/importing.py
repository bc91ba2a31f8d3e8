"""import."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from facekit.cli.options import add_aligned, add_json, runs
from facekit.cli.shared import show, written
from facekit.core.errors import FacekitError
from facekit.core.files import MODEL, check_output
from facekit.inference.detectors.families import FAMILIES
from facekit.inference.pipeline import Pipeline
from facekit.runtime.model_file import named_detector


def import_options(parser: ArgumentParser) -> None:
    runs(parser, import_command)
    parser.add_argument("source", metavar="FILE.onnx")
    parser.add_argument("--out", required=True, metavar="FILE.onnx")
    parser.add_argument("--images", metavar="DIR", help="faces on which to find or check how it wants its pixels")
    parser.add_argument("--preset", help="arcface, sface, yunet or scrfd")
    scaling = "the model takes (pixel - mean) / std, of pixels from 0 to 255; one number, or one for each channel"
    parser.add_argument("--mean", type=float, nargs="+", metavar="N", help=scaling)
    parser.add_argument("--std", type=float, nargs="+", metavar="N", help="see --mean")
    parser.add_argument("--colour", type=str.upper, choices=("RGB", "BGR"), help="the order of its channels")
    parser.add_argument("--embedding", metavar="NAME", help="which output is the embedding, if several could be")
    parser.add_argument("--licence", metavar="TEXT")
    parser.add_argument("--training-data", metavar="TEXT")
    parser.add_argument("--detector", metavar="MODEL", help="finds the faces in --images; default: as elsewhere")
    add_aligned(parser)
    add_json(parser)


def import_command(options: Namespace) -> None:
    from facekit.jobs.importing import Faces, Stated, import_file
    from facekit.runtime.conventions import Convention

    detector = named_detector(options.detector)
    # A detector may be imported to the very path that the environment already names.
    check_output(options.out, MODEL, options.source, None if options.preset in FAMILIES else detector)
    stated = Stated(options.preset, options.colour, _numbers("--mean", options.mean), _numbers("--std", options.std))
    pipeline = Pipeline(detector=options.detector)
    faces = None if options.images is None else Faces(options.images, options.aligned, pipeline)
    given = {"name": Path(options.out).stem, "licence": options.licence, "training_data": options.training_data}
    facts = {key: value for key, value in given.items() if value is not None}
    imported = import_file(options.source, stated, faces, options.embedding, pipeline.compute.threads, **facts)
    imported.model.save(options.out)
    card = imported.model.card
    text = f"It takes `{Convention.of(card)}`, {imported.basis}.\n{written(imported.model, options.out)}"
    show(options, asdict(card) | {"basis": imported.basis}, text)


def _numbers(option: str, values: list[float] | None) -> float | tuple[float, ...] | None:
    if values is None:
        return None
    if len(values) not in (1, 3):
        raise FacekitError(f"{option} takes one number, or one for each of the three channels")
    return values[0] if len(set(values)) == 1 else tuple(values)
