"""One self-contained HTML page of faces in rows, for checking by eye."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from facekit.core.alignment import align
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.files import PathLike
from facekit.core.image import LazyPhoto, encode_image, resize
from facekit.core.parallel import ordered_map, progress, usable_cores
from facekit.evaluation.pages import write_page

SIDE = 80


@dataclass(frozen=True)
class Tile:
    path: str
    # None shows the whole photo.
    face: Face | None
    caption: str = ""
    # Draws the eye to the face that the row is about.
    marked: bool = False


@dataclass(frozen=True)
class Row:
    title: str
    tiles: Sequence[Tile]


@dataclass(frozen=True)
class Section:
    heading: str
    text: str
    rows: Sequence[Row]


def write_face_page(path: PathLike, title: str, summary: Sequence[str], sections: Sequence[Section]) -> None:
    faces: dict[str, set[Face | None]] = {}
    for tile in (tile for section in sections for row in section.rows for tile in row.tiles):
        faces.setdefault(tile.path, set()).add(tile.face)
    drawn = progress(ordered_map(lambda x: _pictures(x, faces[x]), faces, usable_cores()), "Drawing", len(faces))
    write_page(
        path,
        "faces.html",
        title=title,
        summary=summary,
        sections=sections,
        pictures=dict(zip(faces, drawn, strict=True)),
        side=SIDE,
    )


def _pictures(path: str, faces: set[Face | None]) -> dict[Face | None, str]:
    """Each face as a JPEG in base 64. A photo that cannot be read has none."""
    pictures = {}
    try:
        photo = LazyPhoto(path)
        for face in faces:
            if face:
                pixels = align(photo, face.landmarks, (SIDE, SIDE))
            else:
                scale = SIDE / max(photo.width, photo.height)
                width, height = (max(1, round(side * scale)) for side in (photo.width, photo.height))
                pixels = resize(photo.pixels(scale)[0], width, height)
            pictures[face] = base64.b64encode(encode_image(pixels, "face.jpg")).decode()
    except FacekitError:
        return {}
    return pictures
