"""identify."""

import sys
from argparse import ArgumentParser, Namespace

from facekit.cli.options import (
    add_aligned,
    add_detector,
    add_gallery,
    add_json,
    add_model,
    add_paths,
    runs,
)
from facekit.cli.shared import Scans, pipeline_of, place, scan_json, show, where
from facekit.gallery.gallery import Gallery


def identify_options(parser: ArgumentParser) -> None:
    runs(parser, identify, add_gallery, add_paths, add_model, add_detector, add_aligned, add_json)
    parser.add_argument(
        "--far", type=float, default=0.01, help="the share of strangers that may be given a name (0.01)"
    )


def identify(options: Namespace) -> int:
    pipeline = pipeline_of(options)
    with Gallery(options.gallery, pipeline, far=options.far, create=False) as gallery:
        threshold, extrapolated = gallery.threshold()
        if extrapolated:
            print(
                f"The threshold for this gallery's size, {threshold:.3f}, is extrapolated: "
                "`facekit calibrate` on more people would measure it.",
                file=sys.stderr,
            )
        scans = Scans(options, pipeline)
        for scan in scans:
            matches = list(zip(scan.faces, gallery.search(scan.embeddings), strict=True))
            faces = [{"name": x.name, "similarity": x.similarity, "box": face.to_json()["box"]} for face, x in matches]
            listing = "".join(f"\n  {where(face)} {match}" for face, match in matches)
            show(options, scan_json(scan, faces), f"{place(scan)}:{listing or ' no faces'}")
    return scans.status
