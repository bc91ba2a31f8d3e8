"""Putting a model where others can get it."""

import hashlib
import re
from pathlib import Path

from filelock import FileLock

from facekit.core.card import DETECTION, ModelCard
from facekit.core.errors import FacekitError
from facekit.core.files import FileKind, check_output, check_writable, read_bytes, write_bytes
from facekit.zoo import hub
from facekit.zoo.catalogue import built_in, is_url
from facekit.zoo.entry import CATALOGUE_FILE, HUB_FILE, MAX_BYTES, NAME, Entry, format_catalogue, parse_catalogue

MODEL_PAGE = FileKind("a page from `facekit zoo push`", rb"---\nlibrary_name: facekit\n")


def push(content: bytes, card: ModelCard, target: str, name: str, public: bool, replace: bool) -> str:
    """To `hf:owner/repo`, or to a folder that thereby becomes a catalogue. Returns how to name the model from now."""
    if target.startswith("hf:"):
        hub.upload(target[3:], {HUB_FILE: content, "README.md": model_page(card, target)}, public, replace)
        return target
    if is_url(target):
        raise FacekitError(f"{target}: push to hf:owner/repo, or to the folder that this server shows")
    if not NAME.fullmatch(name) or name in built_in():
        raise FacekitError(f"{name!r} cannot name a model: give --name of letters, digits, - and _ that the zoo lacks")
    index, digest = Path(target, CATALOGUE_FILE), hashlib.sha256(content).hexdigest()
    check_writable(index)
    check_output(Path(target, name, "README.md"), MODEL_PAGE)
    with FileLock(index.with_suffix(".lock")):
        entries = parse_catalogue(read_bytes(index, MAX_BYTES), index) if index.exists() else {}
        if name in entries and entries[name].sha256 != digest and not replace:
            raise FacekitError(f"{index}: has another model named {name}; give --name, or --replace")
        # Named by its hash, so the catalogue in place stays true until it is replaced.
        file = f"{name}/{digest[:16]}.onnx"
        write_bytes(Path(target, file), content)
        write_bytes(Path(target, name, "README.md"), model_page(card, name))
        commercial = False if is_non_commercial(card) else None
        entry = Entry(name, card.task, file, digest, card.licence, card.training_data, commercial)
        write_bytes(index, format_catalogue(entries | {name: entry}))
    return name


def is_non_commercial(card: ModelCard) -> bool:
    return bool(re.search(r"non-?commercial|-nc\b", card.licence, re.IGNORECASE))


def model_page(card: ModelCard, name: str) -> bytes:
    facts = {
        "Task": card.task,
        "Licence": card.licence,
        "Training data": card.training_data,
        "Made from": card.parent,
        "Input": "any size" if card.task == DETECTION else "{} x {}, aligned on five points".format(*card.crop_size),
        "Weights": "int8" if card.quantised else "float32",
    }
    if stored := card.calibration:
        facts["Threshold"] = f"{stored.threshold:.3f}, for a false-accept rate of {stored.far:g}"
    usage = f"detect photo.jpg --detector {name}" if card.task == DETECTION else f"verify a.jpg b.jpg --model {name}"
    rows = "\n".join(f"| {label} | {_as_text(value)} |" for label, value in facts.items() if value)
    return f"""---
library_name: facekit
tags: [onnx, face-{card.task}]
---
# {_as_text(card.name)}

    facekit {usage}

| | |
|---|---|
{rows}

Faces are biometric data: use this model only with the consent of the people concerned. Its error rates may differ
between groups of people, and it does not tell a live face from a picture of one.
""".encode(errors="replace")


def _as_text(value: str) -> str:
    """In a code span nothing is markup."""
    return "`{}`".format(re.sub(r"[`\s]+", " ", str(value)).strip().replace("|", "\\|"))
