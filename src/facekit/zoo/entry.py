"""A catalogue's entries, and its file format."""

import json
import re
from dataclasses import asdict, dataclass, fields
from pathlib import PurePosixPath
from typing import Any

from facekit.core.calibration import Calibration
from facekit.core.card import DETECTION, RECOGNITION
from facekit.core.errors import FacekitError

FORMAT_VERSION = 1
MAX_BYTES = 16 << 20
CATALOGUE_FILE, HUB_FILE = "catalogue.json", "model.onnx"
# No suffix that a file would have, and nothing that leaves a folder.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")


@dataclass(frozen=True)
class Entry:
    name: str
    task: str
    # In the repository or, without one, beside the catalogue.
    file: str
    sha256: str
    licence: str = "unknown"
    training_data: str = "unknown"
    # None where nobody has said.
    commercial: bool | None = None
    about: str = ""
    repo: str | None = None
    revision: str | None = None
    # For another project's file: how `facekit import` gives it a card, and its publisher's threshold.
    preset: str | None = None
    published_threshold: float | None = None
    # Thresholds that were measured for it, as a card holds them.
    calibration: dict | None = None
    # The folder or URL of a team's catalogue.
    home: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if not isinstance(value := getattr(self, field.name), field.type):  # type: ignore[arg-type]
                raise ValueError(f"{self.name}'s {field.name} cannot be {value!r}")
        if not NAME.fullmatch(self.name):
            raise ValueError(f"the name {self.name!r} may hold only letters, digits, - and _")
        if self.task not in (RECOGNITION, DETECTION):
            raise ValueError(f"{self.name} has the unknown task {self.task!r}")
        if not re.fullmatch(r"[0-9a-f]{64}", self.sha256):
            raise ValueError(f"{self.name} needs a sha256 of 64 hex digits")
        if PurePosixPath(self.file).is_absolute() or re.search(r"(^|/)\.\.(/|$)|[\\:]", self.file):
            raise ValueError(f"{self.name}'s file must lie inside the catalogue's folder")
        # A damaged calibration shows when the catalogue is read, not after a download.
        self.card_facts()

    def card_facts(self) -> dict[str, Any]:
        """What goes into the card of a file that has none."""
        facts = {key: getattr(self, key) for key in ("name", "licence", "training_data", "published_threshold")}
        return facts | {"calibration": Calibration.from_json(self.calibration) if self.calibration else None}

    def to_json(self) -> dict[str, object]:
        return {key: value for key, value in asdict(self).items() if value is not None}


def parse_catalogue(content: bytes, source: object, home: str | None = None) -> dict[str, Entry]:
    try:
        values = json.loads(content)
        if values["format_version"] > FORMAT_VERSION:
            raise FacekitError(f"{source}: has catalogue format {values['format_version']}; upgrade facekit")
        return {
            name: Entry(name, **given | {key: given[key].strip().lower() for key in ("task", "sha256")}, home=home)
            for name, given in values["models"].items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FacekitError(f"{source}: not a catalogue of models: {cause}") from error


def format_catalogue(entries: dict[str, Entry]) -> bytes:
    models = {name: entry.to_json() for name, entry in entries.items()}
    for model in models.values():
        del model["name"]
    return json.dumps({"format_version": FORMAT_VERSION, "models": models}, indent=2).encode()
