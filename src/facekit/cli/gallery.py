"""enroll, identify and the gallery's upkeep."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from facekit.cli.shared import Scans, pipeline_of, place, scan_json, show, where
from facekit.core.folders import find_files
from facekit.inference.gallery import Gallery


def enroll(options: Namespace) -> int:
    photos = [(options.name or _person(file, path), file) for path in options.paths for file in find_files([path])]
    pipeline = pipeline_of(options)
    pipeline.load(options.aligned)
    with Gallery(options.gallery, pipeline) as gallery:
        results = gallery.enroll_all(photos, options.replace, options.aligned)
    for result in results:
        if result.error:
            print(f"facekit: {result.error}", file=sys.stderr)
        else:
            box = result.face and result.face.to_json()["box"]
            used = f", the face at {where(result.face)}" if result.face else ""
            show(
                options,
                {"path": result.image, "name": result.name, "box": box},
                f"{result.image!s}: {result.name}{used}",
            )
    return 2 if any(result.error for result in results) else 0


def _person(file: str, given: str) -> str:
    """The first folder below the one given, as in training; failing that, the photo's own folder."""
    parts = Path(file).relative_to(given).parts
    return parts[0] if len(parts) > 1 else Path(os.path.abspath(file)).parent.name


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


def list_people(options: Namespace) -> None:
    with Gallery(options.gallery, create=False) as gallery:
        people = gallery.people()
    lines = [f"{name}: {count} photo{'s' * (count > 1)}" for name, count in people.items()]
    show(options, people, "\n".join(lines) or "Nobody is enrolled")


def remove(options: Namespace) -> None:
    with Gallery(options.gallery, create=False) as gallery:
        gallery.remove(*options.names)
    print(f"Erased {', '.join(options.names)}")


def migrate(options: Namespace) -> None:
    pipeline = pipeline_of(options)
    with Gallery(options.gallery, pipeline, create=False) as gallery:
        print(f"Embedded {gallery.migrate(options.photos):,} photos with {pipeline.embedder.model.card.name}")
