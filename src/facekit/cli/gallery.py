"""enroll, and the gallery's upkeep."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from facekit.cli.options import (
    add_aligned,
    add_detector,
    add_gallery,
    add_json,
    add_model,
    runs,
)
from facekit.cli.parser import add_command
from facekit.cli.shared import pipeline_of, show, where
from facekit.core.folders import find_files
from facekit.gallery.gallery import Gallery


def enroll_options(parser: ArgumentParser) -> None:
    runs(parser, enroll, add_gallery, add_model, add_detector, add_aligned, add_json)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="photos or folders; a photo's folder names its person")
    parser.add_argument("--name", help="the person in all of the photos")
    parser.add_argument("--replace", action="store_true", help="drop these people's earlier photos")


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


def gallery_options(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    runs(add_command(actions, "list", "list the people"), list_people, add_gallery, add_json)
    erase = runs(add_command(actions, "remove", "erase people"), remove, add_gallery)
    erase.add_argument("names", nargs="+", metavar="NAME")
    move = add_command(actions, "migrate", "embed every photo again with --model")
    runs(move, migrate, add_gallery, add_model, add_detector)
    move.add_argument("--photos", metavar="DIR", help="where to look for photos that have moved")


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
