"""A catalogue entry's file, from wherever it is, checked against its hash."""

import hashlib
from pathlib import Path
from urllib.parse import quote

from facekit.core.card import MAX_MODEL_BYTES
from facekit.core.errors import FacekitError
from facekit.core.files import read_bytes
from facekit.zoo import hub
from facekit.zoo.catalogue import is_url, place_by_hand
from facekit.zoo.entry import Entry


def download(entry: Entry) -> bytes:
    by_hand = place_by_hand(entry)
    if by_hand.exists():
        return _checked(read_bytes(by_hand, MAX_MODEL_BYTES), entry, by_hand)
    if not entry.repo and not is_url(entry.home or ""):
        path = Path(entry.home or "", entry.file)
        return _checked(read_bytes(path, MAX_MODEL_BYTES), entry, path)
    url = hub.url_of(entry.repo, entry.file, entry.revision) if entry.repo else f"{entry.home}/{quote(entry.file)}"
    try:
        if entry.repo:
            return hub.read_file(entry.repo, entry.file, entry.revision, entry.sha256)
        return _checked(hub.read_url(url, MAX_MODEL_BYTES), entry, url)
    except FacekitError as error:
        raise FacekitError(
            f"{error}. Try again, or fetch {url} (sha256 {entry.sha256}) on any machine and put it at {by_hand}"
        ) from error


def _checked(content: bytes, entry: Entry, source: object) -> bytes:
    if hashlib.sha256(content).hexdigest() != entry.sha256:
        raise FacekitError(f"{source}: is not the file of {entry.name}, whose sha256 starts {entry.sha256[:12]}")
    return content
