"""Lists of photos and their people, as `cluster` and `audit` write them and `train` and `enroll` read them."""

import csv
import io
import logging
import os
import re
from collections.abc import Iterable

from facekit.core.errors import FacekitError
from facekit.core.files import FileKind, PathLike, check_output, write_bytes
from facekit.core.folders import IMAGE_SUFFIXES, has_suffix
from facekit.core.tables import MXNET_LIST

log = logging.getLogger(__name__)

LIST_SUFFIXES = frozenset([".csv", ".tsv", ".txt"])
# The quotes tell our header from that of a list which the user made, or saved from a spreadsheet.
LIST = FileKind("a list as facekit wrote it", rb'"photo"[,\t]"person"\n')
# What the reader would take for the end of a line or a folder, or cannot decode.
_UNLISTABLE = re.compile(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029\ud800-\udfff]" + r"|\\" * (os.sep == "/"))


def is_list(path: PathLike) -> bool:
    return has_suffix(path, LIST_SUFFIXES | MXNET_LIST) and not os.path.isdir(path)


def check_list_target(path: PathLike, *inputs: PathLike | None) -> None:
    check_output(path, LIST, *inputs)
    if not has_suffix(path, LIST_SUFFIXES):
        raise FacekitError(f"{path}: a list's name must end in .csv, .tsv or .txt")


def write_list(path: PathLike, rows: Iterable[tuple[str, str]]) -> int:
    """Write (photo, person) rows, and return their number. Paths are absolute, so that any `data.root` suits them."""
    text, count = io.StringIO(), 0
    separator = "," if has_suffix(path, frozenset([".csv"])) else "\t"
    text.write(f'"photo"{separator}"person"\n')
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    for given, person in rows:
        photo = os.path.abspath(given)
        if _UNLISTABLE.search(photo + person) or not has_suffix(photo, IMAGE_SUFFIXES):
            log.warning("Left %r out of %s, which cannot hold that name", given, path)
            continue
        # The space, which the reader drops, keeps a spreadsheet from running the name as a formula.
        writer.writerow([photo, f" {person}" if person.startswith(("=", "+", "-", "@")) else person])
        count += 1
    write_bytes(path, text.getvalue().encode(), private=True)
    return count
