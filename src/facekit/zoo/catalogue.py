"""Which names there are: ours, and those of the team's catalogue that FACEKIT_ZOO points to."""

import functools
import logging
import os
from pathlib import Path

from facekit.core.cache import cache_folder, cached
from facekit.core.card import DETECTION, RECOGNITION
from facekit.core.errors import FacekitError
from facekit.core.files import read_bytes
from facekit.zoo.entry import CATALOGUE_FILE, MAX_BYTES, Entry, parse_catalogue

log = logging.getLogger(__name__)

DEFAULTS = {RECOGNITION: "sface", DETECTION: "yunet"}


def is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


@functools.cache
def built_in() -> dict[str, Entry]:
    path = Path(__file__).with_name(CATALOGUE_FILE)
    return parse_catalogue(path.read_bytes(), path)


def entries(refresh: bool = False) -> dict[str, Entry]:
    """A team's catalogue adds names, and cannot change what ours mean."""
    return built_in() | {name: entry for name, entry in _team(refresh).items() if name not in built_in()}


def known_offline() -> dict[str, Entry]:
    """Those that can be listed with no request."""
    return built_in() if is_url(os.environ.get("FACEKIT_ZOO", "")) else entries()


def place_by_hand(entry: Entry) -> Path:
    """Where a user with no connection can put the published file."""
    return cache_folder() / "zoo" / f"{entry.name}.onnx"


def find(name: str, refresh: bool = False) -> Entry:
    """A name that is already known costs no request, unless `refresh` asks for one."""
    if entry := built_in().get(name) or entries(refresh).get(name) or entries(refresh=True).get(name):
        return entry
    raise FacekitError(f"{name}: no such file, and no such model in the zoo; it has {', '.join(entries())}")


def _team(refresh: bool) -> dict[str, Entry]:
    home = os.environ.get("FACEKIT_ZOO", "").removesuffix(CATALOGUE_FILE).rstrip("/")
    if not home:
        return {}
    source = f"{home}/{CATALOGUE_FILE}"
    if not is_url(home):
        return parse_catalogue(read_bytes(source, MAX_BYTES), source, home)

    def download() -> bytes:
        from facekit.zoo.hub import read_url

        # Only a sound catalogue replaces the last one.
        parse_catalogue(content := read_url(source, MAX_BYTES), source)
        return content

    try:
        content = cached(("catalogue", home), download, refresh)
    except FacekitError as error:
        if not refresh:
            raise
        content = cached(("catalogue", home), download)
        log.warning("%s; using the copy from before", error)
    return parse_catalogue(content, source, home)
