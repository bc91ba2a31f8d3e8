"""Finding photos and videos under the paths that users give."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.core.sources import Source, is_stream, shown

IMAGE_SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".webp",
        ".tif",
        ".tiff",
        ".bmp",
        ".pgm",
        ".ppm",
        ".gif",
        ".avif",
        ".heic",
        ".heif",
    ]
)
# Containers that state no length, so that any part of one is a valid file.
OPEN_ENDED_SUFFIXES = frozenset([".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".vob", ".h264", ".h265", ".hevc"])
VIDEO_SUFFIXES = OPEN_ENDED_SUFFIXES.union(
    [".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".avi", ".mkv", ".webm", ".flv", ".ogv", ".wmv", ".asf"],
    [".mxf", ".mjpeg", ".mjpg", ".y4m", ".dav"],
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES


def has_suffix(path: PathLike, suffixes: frozenset[str]) -> bool:
    return os.path.splitext(path)[1].lower() in suffixes


def walk(folder: PathLike) -> Iterator[str]:
    """Every visible file under a folder, in a fixed order. Links to folders are followed, but not in circles."""

    def visit(current: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(current)) in above:
            return
        try:
            entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(current))
        except OSError as error:
            raise FacekitError(f"{current}: {error.strerror}") from error
        for name, is_folder in entries:
            if not name.startswith(".") and name != "__MACOSX":
                path = os.path.join(current, name)
                yield from visit(path, above | {real}) if is_folder else [path]

    return visit(os.fspath(folder), frozenset())


def find_files(paths: Iterable[Source], suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[str]:
    """Files that are named are taken whatever their suffix; folders are searched."""
    found = []
    for path in paths:
        if isinstance(path, int):
            found.append(str(path))
        elif is_stream(path) and suffixes != MEDIA_SUFFIXES:
            raise FacekitError(f"{shown(path)}: is a URL; give a file or a folder")
        elif not os.path.isdir(path):
            found.append(os.fspath(path))
        elif inside := [file for file in walk(path) if has_suffix(file, suffixes)]:
            found += inside
        else:
            raise FacekitError(f"{path}: holds no photos")
    return found


def find_people(folder: PathLike) -> tuple[list[str], list[str]]:
    """The photos under a folder that has a folder for each person, and the person in each."""
    if not os.path.isdir(folder):
        raise FacekitError(f"{folder}: no such folder")
    photos = [(path, Path(path).relative_to(folder).parts) for path in find_files([folder])]
    photos = [(path, parts) for path, parts in photos if len(parts) > 1]
    if not photos:
        raise FacekitError(f"{folder}: expected a folder for each person inside it")
    return [path for path, _ in photos], [parts[0] for _, parts in photos]
