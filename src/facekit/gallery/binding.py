"""Which models may use a gallery: the ones that enrolled in it, and those that were calibrated against them."""

import functools
import json
import sqlite3
from dataclasses import asdict

from facekit.core.calibration import Bridge, Calibration
from facekit.core.errors import GalleryError
from facekit.gallery.store import version_of
from facekit.runtime.model_file import ModelFile


def calibrations_for(database: sqlite3.Connection, model: ModelFile, path: object) -> list[Calibration | None]:
    """For each model that has enrolled faces, the calibration of `model` against it. None stands for `model` itself."""
    own, found = {model.fingerprint, *model.card.lineage}, list[Calibration | None]()
    stored = "relatives" if version_of(database) > 1 else "'{}'"
    for fingerprint, name, relatives in database.execute(f"SELECT fingerprint, name, {stored} FROM model"):
        try:
            same, theirs = _parse(relatives)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise GalleryError(f"{path}: its record of {name} is damaged: {error}") from error
        usable = [x for x in model.card.bridges if {fingerprint, *same}.intersection(x.fingerprints)]
        usable += [x for x in theirs if own.intersection(x.fingerprints)]
        if own.intersection((fingerprint, *same)):
            found.append(None)
        elif usable:
            found.append(usable[0].calibration)
        else:
            raise GalleryError(
                f"{path}: was enrolled with {name} ({fingerprint[:8]}), not {model.card.name} "
                f"({model.fingerprint[:8]}); `facekit gallery migrate` moves it"
            )
    return found


def bind(database: sqlite3.Connection, model: ModelFile, path: object) -> None:
    """Record that `model` is about to enrol."""
    if None not in calibrations_for(database, model, path):
        record = {"lineage": model.card.lineage, "bridges": [asdict(bridge) for bridge in model.card.bridges]}
        database.execute("INSERT INTO model VALUES (?, ?, ?)", (model.fingerprint, model.card.name, json.dumps(record)))


@functools.lru_cache(8)
def _parse(text: str) -> tuple[list[str], list[Bridge]]:
    record = json.loads(text)
    return list(map(str, record.get("lineage", ()))), list(map(Bridge.from_json, record.get("bridges", ())))
