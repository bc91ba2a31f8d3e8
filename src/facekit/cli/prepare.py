"""prepare."""

import sys
from argparse import ArgumentParser, Namespace

from facekit.cli.options import (
    add_detector,
    add_json,
    runs,
)
from facekit.cli.shared import pipeline_of, show
from facekit.core.errors import FacekitError


def prepare_options(parser: ArgumentParser) -> None:
    runs(parser, prepare, add_detector, add_json)
    parser.add_argument("photos", metavar="PHOTOS")
    parser.add_argument("out", metavar="OUT")


def prepare(options: Namespace) -> None:
    from facekit.jobs import prepare

    aligned, rejects = prepare.prepare(pipeline_of(options), options.photos, options.out)
    for reason in rejects.values():
        print(f"Rejected {reason}", file=sys.stderr)
    if not aligned:
        raise FacekitError(f"{options.photos}: no photo could be aligned")
    show(
        options,
        {"aligned": aligned, "rejects": rejects},
        f"{aligned:,} crops are in {options.out}; {len(rejects):,} photos were rejected",
    )
