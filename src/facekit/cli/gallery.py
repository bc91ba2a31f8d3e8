"""enroll, and the gallery's upkeep."""

import os
import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Mapping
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
from facekit.core.errors import FacekitError
from facekit.core.folders import find_files
from facekit.core.lists import is_list
from facekit.core.tables import read_list
from facekit.gallery.gallery import Gallery


def enroll_options(parser: ArgumentParser) -> None:
    runs(parser, enroll, add_gallery, add_model, add_detector, add_aligned, add_json)
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="photos, folders or lists; a photo's folder names its person"
    )
    naming = parser.add_mutually_exclusive_group()
    naming.add_argument("--name", help="the person in all of the photos")
    naming.add_argument("--by-filename", action="store_true", help="each file's name, less its suffix, is its person's")
    parser.add_argument("--replace", action="store_true", help="drop these people's earlier photos")
    parser.add_argument(
        "--force",
        action="store_true",
        help="take photos that are there under another name, or unlike the person's others",
    )


def enroll(options: Namespace) -> int:
    photos, guessed = [], defaultdict(list)
    for path in options.paths:
        if is_list(path):
            if options.name or options.by_filename:
                raise FacekitError(f"{path}: a list names its own people; leave out --name and --by-filename")
            files, people = read_list(path, os.path.dirname(path))
            photos += list(zip(people, files, strict=True))
            continue
        for file in find_files([path]):
            # The first folder below the one given names the person, as in training; failing that, the photo's own.
            parts = Path(file).relative_to(path).parts
            folder = parts[0] if len(parts) > 1 else Path(os.path.abspath(file)).parent.name
            photos.append((options.name or (Path(file).stem if options.by_filename else folder), file))
            if len(parts) < 2 and not (options.name or options.by_filename):
                guessed[folder].append(file)
    pipeline = pipeline_of(options)
    pipeline.load(options.aligned)
    if not (pipeline.embedder.model.card.calibration or pipeline.embedder.model.card.published_threshold):
        _refuse_named_files(guessed)
    with Gallery(options.gallery, pipeline) as gallery:
        results = gallery.enroll_all(photos, options.replace, options.aligned, options.force, guessed)
    for error in dict.fromkeys(result.error for result in results if result.error):
        print(f"facekit: {error}", file=sys.stderr)
    for result in results:
        if not result.error:
            used = f", the face at {where(result.face)}" if result.face else ""
            show(options, result.to_json(), f"{result.image!s}: {result.name}{used}")
    return 2 if any(result.error for result in results) else 0


def _refuse_named_files(folders: Mapping[str, list[str]]) -> None:
    """With no threshold the faces cannot say whether a folder is one person, so its files' names must."""
    for folder, files in folders.items():
        if len({re.sub(r"[\W\d_]", "", Path(file).stem).lower() for file in files}) > 1:
            raise FacekitError(
                f"{os.path.dirname(files[0]) or '.'}: its files have different names, so it may hold several people; "
                f"give --by-filename if it does, or --name {shlex.quote(folder)} if not"
            )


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
