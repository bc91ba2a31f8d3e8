"""Photos with their faces marked, from WIDER FACE's, RetinaFace's and SCRFD's label files."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facekit.core.errors import FacekitError, first_line
from facekit.core.files import PathLike, read_bytes
from facekit.core.tables import MAX_TABLE_BYTES, SUFFIX_PATTERN, locate, read_text

MAX_COORDINATE = 1e6
WIDER_COLUMNS, INVALID_COLUMN, LANDMARK_COLUMNS = 10, 7, 19
# SCRFD's files add the photo's width and height.
_PHOTO = re.compile(rf'(?:#\s*)?"?(.+(?:{SUFFIX_PATTERN}))"?([\s,;]+\d+[\s,;]+\d+)?', re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Scene:
    path: str
    # [face, 4]: x1, y1, x2, y2.
    boxes: np.ndarray
    # [face, 10], NaN where they are not marked.
    landmarks: np.ndarray
    # A face that does not count is neither missed nor wrongly found.
    counts: np.ndarray

    @classmethod
    def of(cls, path: str, boxes: np.ndarray, counts: np.ndarray, landmarks: np.ndarray | None = None) -> "Scene":
        points = np.full((len(boxes), 10), np.nan) if landmarks is None else landmarks
        return cls(path, boxes.astype(np.float32), points.astype(np.float32), counts & (sides(boxes) > 0).all(1))


def sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2:4] - boxes[..., :2]


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[a, b] intersection over union. Both edges' pixels are inside, as WIDER's rules have it."""
    a, b = a[:, None, :4].astype(np.float64), b[None, :, :4].astype(np.float64)
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + 1).clip(0).prod(2)
    return shared / np.maximum((sides(a) + 1).prod(2) + (sides(b) + 1).prod(2) - shared, 1e-9)


def read_scenes(labels: PathLike, images: PathLike | None = None) -> list[Scene]:
    """`images` is where the photos are; by default the `images` folder beside the labels, or else their own."""
    beside = Path(labels).parent / "images"
    root = images or (beside if beside.is_dir() else beside.parent)
    if Path(labels).suffix.lower() == ".mat":
        faces = read_mat(labels, "invalid_label_list").items()
        scenes = [Scene.of(locate(root, name), boxes, invalid == 0) for name, (boxes, invalid) in faces]
    else:
        scenes = [_scene(labels, root, *block) for block in _blocks(labels)]
    if not scenes:
        raise FacekitError(f"{labels}: names no photos")
    return scenes


Rows = list[tuple[int, list[float]]]


def _blocks(path: PathLike) -> Iterator[tuple[int, re.Match[str], Rows]]:
    """Each photo's line, and the rows of numbers under it."""
    block: tuple[int, re.Match[str], Rows] | None = None
    for number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.strip(" \t,;")
        if not line:
            continue
        try:
            values = [float(field.strip('"')) for field in re.split(r"[\s,;]+", line)]
        except ValueError:
            if photo := _PHOTO.fullmatch(line[:4096]):
                yield from [block] if block else []
                block = number, photo, []
            # Before the first photo, it is a title.
            elif block and not line.startswith("#"):
                raise FacekitError(f"{path}, line {number}: expected a photo or numbers, found {line[:80]!r}") from None
            continue
        if block is None or not all(abs(value) < MAX_COORDINATE for value in values):
            raise FacekitError(f"{path}, line {number}: these numbers are out of range, or follow no photo's name")
        block[2].append((number, values))
    yield from [block] if block else []


def _scene(path: PathLike, root: PathLike, number: int, photo: re.Match[str], rows: Rows) -> Scene:
    if rows and len(rows[0][1]) == 1:
        count, rows = rows[0][1][0], rows[1:]
        # WIDER gives a photo with no faces one row of zeros.
        rows = [] if not count and len(rows) == 1 and not any(rows[0][1]) else rows
        if count != len(rows):
            raise FacekitError(f"{path}, line {number}: {photo[1]} should have {count:g} faces, but has {len(rows)}")
    elif not photo[0].startswith("#") and not rows:
        raise FacekitError(f"{path}, line {number}: {photo[1]} has no count of faces; is the file cut short?")
    boxes, landmarks, counts = np.zeros((len(rows), 4)), np.full((len(rows), 10), np.nan), np.ones(len(rows), bool)
    for face, (line, values) in enumerate(rows):
        if len(values) not in (4, 5, WIDER_COLUMNS, LANDMARK_COLUMNS, LANDMARK_COLUMNS + 1):
            raise FacekitError(f"{path}, line {line}: expected 4, 5, 10, 19 or 20 numbers, found {len(values)}")
        boxes[face] = values[:4]
        if len(values) == WIDER_COLUMNS or (len(values) == 5 and photo[2]):
            counts[face] = values[INVALID_COLUMN if len(values) == WIDER_COLUMNS else 4] != 1
        elif len(values) >= LANDMARK_COLUMNS and min(values[6:LANDMARK_COLUMNS:3]) >= 0:
            landmarks[face] = np.reshape(values[4:LANDMARK_COLUMNS], (5, 3))[:, :2].ravel()
    if not photo[2]:
        boxes[:, 2:] += boxes[:, :2]
    return Scene.of(locate(root, photo[1]), boxes, counts, landmarks)


def read_mat(path: PathLike, column: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """By photo, the boxes in one of WIDER's MATLAB files, and the numbers of another of its lists."""
    from scipy.io import loadmat

    content = read_bytes(path, MAX_TABLE_BYTES)
    try:
        lists, found = loadmat(io.BytesIO(content)), {}
        columns = [lists[name][:, 0] for name in ("event_list", "file_list", "face_bbx_list", column)]
        for event, *photos in zip(*columns, strict=True):
            for name, boxes, numbers in zip(*(cells[:, 0] for cells in photos), strict=True):
                boxes = boxes.reshape(-1, 4).astype(np.float64)
                boxes[:, 2:] += boxes[:, :2]
                found[f"{event[0]}/{name[0]}.jpg"] = boxes, numbers.ravel().astype(int)
        return found
    except Exception as error:  # SciPy's reader can raise anything on a damaged file.
        raise FacekitError(f"{path}: not one of WIDER FACE's .mat files: {first_line(error)}") from error
