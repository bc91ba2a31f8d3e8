"""verify."""

from argparse import ArgumentParser, Namespace

from facekit.cli.options import (
    add_aligned,
    add_detector,
    add_json,
    add_model,
    runs,
)
from facekit.cli.shared import pipeline_of, show, where


def verify_options(parser: ArgumentParser) -> None:
    runs(parser, verify, add_model, add_detector, add_aligned, add_json)
    parser.add_argument("a", metavar="A")
    parser.add_argument("b", metavar="B")
    parser.add_argument(
        "--threshold", type=float, help="used as it is; default: the model's own, which follows the faces"
    )


def verify(options: Namespace) -> int:
    result = pipeline_of(options).verify(options.a, options.b, aligned=options.aligned, threshold=options.threshold)
    used = "".join(
        f"\n  {path}: the face at {where(face)}"
        for path, face in zip((options.a, options.b), result.faces, strict=True)
        if face
    )
    show(options, result.to_json(), f"{result}{used}")
    return 0 if result.same else 1
