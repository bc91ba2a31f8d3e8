"""From what a user calls a model to its file's content: a path, a zoo name or `hf:owner/repo`."""

import contextlib
import logging
import os
import re
from dataclasses import replace

from facekit.core.cache import cached
from facekit.core.card import MAX_MODEL_BYTES
from facekit.core.errors import FacekitError
from facekit.core.files import PathLike, read_bytes
from facekit.zoo import catalogue
from facekit.zoo.entry import HUB_FILE, NAME, Entry

log = logging.getLogger(__name__)


def is_path(model: PathLike) -> bool:
    if not isinstance(model, str) or os.path.isfile(model):
        return True
    return not (model.startswith("hf:") or NAME.fullmatch(model))


def read_model(model: PathLike, refresh: bool = False) -> bytes:
    """What was downloaded once is used again with no request, unless `refresh` asks for the newest."""
    if is_path(model):
        return read_bytes(model, MAX_MODEL_BYTES)
    name = os.fspath(model)
    if not name.startswith("hf:"):
        entry = catalogue.find(name, refresh)
        # With this, a warm start imports neither the hub's client nor `onnx`.
        return cached(_key(entry), lambda: _with_card(entry))
    from facekit.zoo import hub

    if not (parts := re.fullmatch(r"hf:([\w.-]+/[\w.-]+)(?:@([\w./-]+))?", name)):
        raise FacekitError(f"{name}: write it as hf:owner/repo or hf:owner/repo@revision")
    return hub.read_file(parts[1], HUB_FILE, parts[2], refresh=refresh)


def is_at_hand(model: PathLike) -> bool:
    """True only if `read_model` needs no request. It makes none itself, so it does not look into the hub's cache."""
    if is_path(model):
        return True
    if not (entry := catalogue.known_offline().get(os.fspath(model))):
        return False
    if catalogue.place_by_hand(entry).exists() or (entry.home is not None and not entry.repo):
        return True

    def absent() -> bytes:
        raise LookupError

    with contextlib.suppress(LookupError):
        return bool(cached(_key(entry), absent))
    return False


def _key(entry: Entry) -> tuple[object, ...]:
    return "zoo", replace(entry, home=None)


def _with_card(entry: Entry) -> bytes:
    from facekit.runtime.onnx_file import parse_onnx
    from facekit.runtime.presets import Foreign
    from facekit.zoo.download import download

    content = download(entry)
    if entry.commercial is False:
        log.warning("%s is not for commercial use. Its terms: %s", entry.name, entry.licence)
    if entry.preset is None:
        return content
    return Foreign(parse_onnx(content, entry.name), entry.name, entry.preset).content(**entry.card_facts())
