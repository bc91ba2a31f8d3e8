"""IJB-B, IJB-C and any other set of templates, as InsightFace lays them out."""

import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.core.tables import SUFFIX_PATTERN, locate, read_text

MEMBERS, LANDMARKS, PAIRS = "_face_tid_mid.txt", "_name_5pts_score.txt", "_template_pair_label.txt"
_AS_SPACES = str.maketrans('\t,;|"\xa0\r', " " * 6 + "\n")
_PHOTO = re.compile(rf" *(.*?(?:{SUFFIX_PATTERN}))(?: |$)", re.IGNORECASE)
_NOT_A_PAIR = re.compile(rb"^(?! *(?:\d{1,9} +\d{1,9} +[01] *)?(?:#.*)?$)", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class TemplateSet:
    """A template is all that one sighting knows of a person: some media, each a photo or the frames of one video."""

    source: str
    photos: list[str]
    # For each photo: [5, 2] points, the detector's score, its template as a number from 0, and its medium.
    landmarks: np.ndarray
    detector_scores: np.ndarray
    templates: np.ndarray
    media: np.ndarray
    # [pair, 2] templates.
    pairs: np.ndarray
    same: np.ndarray


def read_ijb(folder: PathLike) -> TemplateSet:
    """`folder` holds `meta` and `loose_crop`."""
    lists = sorted(Path(folder, "meta").glob(f"[!.]*{PAIRS}"))
    if len(lists) != 1:
        raise FacekitError(
            f"{folder}: expected one file such as meta/ijbc{PAIRS}, found {len(lists)}; "
            "give the IJBB or IJBC folder of InsightFace's release"
        )
    members_file, landmarks_file = (str(lists[0]).removesuffix(PAIRS) + end for end in (MEMBERS, LANDMARKS))
    names, members = _photo_table(members_file, 2, "its template and its medium")
    placed, values = _photo_table(landmarks_file, 11, "five points and a score")
    if names != placed:
        raise FacekitError(f"{landmarks_file}: must list the same photos as {members_file}, in the same order")
    root = os.path.join(folder, "loose_crop")
    photos = [locate(root, name) for name in names]
    if missing := [photo for photo in photos if not os.path.isfile(photo)]:
        raise FacekitError(f"{missing[0]}: does not exist, like {len(missing) - 1:,} more of the listed photos")
    numbers, templates = np.unique(members[:, 0], return_inverse=True)
    pairs, same = read_template_pairs(lists[0], numbers)
    landmarks = values[:, :10].reshape(-1, 5, 2)
    return TemplateSet(str(folder), photos, landmarks, values[:, 10], templates, members[:, 1], pairs, same)


def _spaced(path: PathLike) -> str:
    return read_text(path).replace("\r\n", "\n").translate(_AS_SPACES)


def _photo_table(path: str, columns: int, meaning: str) -> tuple[list[str], np.ndarray]:
    names: list[str] = []
    rows = []
    for number, line in enumerate(_spaced(path).split("\n"), 1):
        photo = _PHOTO.match(line)
        # Before the first photo, it is a title.
        if not line.strip() or line.startswith("#") or not (photo or names):
            continue
        try:
            values = np.array(line[photo.end() :].split() if photo else [], float)
        except ValueError:
            values = np.zeros(0)
        if not photo or len(values) != columns or not np.isfinite(values).all():
            raise FacekitError(f"{path}, line {number}: expected a photo, {meaning}, found {line.strip()[:80]!r}")
        names.append(photo[1])
        rows.append(values)
    if not names:
        raise FacekitError(f"{path}: names no photos")
    return names, np.stack(rows)


def read_template_pairs(path: PathLike, templates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs, as places among the rising numbers in `templates`, and whether each shows one person."""
    # IJB-C has 15 million lines, so none of them passes through Python code.
    text = _spaced(path).encode()
    if not (first := re.search(rb"^ *\d", text, re.MULTILINE)):
        raise FacekitError(f"{path}: names no pairs of templates")
    if wrong := _NOT_A_PAIR.search(text, first.start()):
        line = text.count(b"\n", 0, wrong.start()) + 1
        raise FacekitError(f"{path}, line {line}: expected the numbers of two templates, and 1 or 0")
    rows = np.loadtxt(io.BytesIO(text), np.int32, skiprows=text.count(b"\n", 0, first.start()), ndmin=2)
    pairs, same = np.empty((len(rows), 2), np.int32), rows[:, 2] == 1
    for side in (0, 1):
        pairs[:, side] = np.searchsorted(templates, rows[:, side]).clip(max=len(templates) - 1)
        if len(unknown := rows[templates[pairs[:, side]] != rows[:, side], side]):
            raise FacekitError(f"{path}: names the template {unknown[0]}, which has no photos")
    if same.all() or not same.any():
        raise FacekitError(f"{path}: needs pairs of both the same and different people")
    return pairs, same
