"""`facekit import`: another project's file, with a convention that is stated, found from faces, or both."""

import itertools
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from facekit.core.alignment import align
from facekit.core.card import DETECTION, ModelCard
from facekit.core.errors import FacekitError
from facekit.core.folders import find_files
from facekit.core.image import LazyPhoto, crop_of
from facekit.core.parallel import ordered_map
from facekit.inference.aligned import has_crop_size
from facekit.inference.convention_search import MIN_PEOPLE, ConventionSearch, Finding
from facekit.inference.drawn_faces import drawn_faces
from facekit.inference.pipeline import Pipeline
from facekit.inference.prominence import most_prominent
from facekit.runtime.conventions import USUAL, Convention, Numbers
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_file import CARD_KEY, fingerprint_of, metadata, read_onnx
from facekit.runtime.onnx_run import runner
from facekit.runtime.presets import Foreign

MAX_FACES, MAX_PHOTOS, DRAWN_FACES = 24, 96, 8


@dataclass(frozen=True)
class Stated:
    """What the user says about the model's input. The other fields take the place of a preset's."""

    preset: str | None = None
    colour: str | None = None
    mean: Numbers | None = None
    std: Numbers | None = None

    def __post_init__(self) -> None:
        if not self.preset and (self.mean is None) != (self.std is None):
            raise FacekitError("give --mean and --std together")
        if self.mean is not None and self.std is not None and 0 < np.max(self.mean) <= 1 and np.max(self.std) <= 1:
            mean, std = (tuple(255 * np.atleast_1d(x)) for x in (self.mean, self.std))
            likely = Convention(self.colour or "RGB", mean, std)
            raise FacekitError(f"--mean and --std are for pixels from 0 to 255; you may mean `{likely}`")

    @property
    def fields(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None and key != "preset"}

    @property
    def has_scaling(self) -> bool:
        return bool(self.preset) or self.mean is not None


@dataclass(frozen=True)
class Faces:
    folder: str
    aligned: bool
    pipeline: Pipeline

    def crops(self, size: tuple[int, int]) -> np.ndarray:
        """Spread over the whole folder, so that they show as many people as possible."""
        if not os.path.isdir(self.folder):
            raise FacekitError(f"{self.folder}: no such folder")
        files = find_files([self.folder])
        stride = max(len(files) // MAX_FACES, 1)
        spread = itertools.chain.from_iterable(files[start::stride] for start in range(stride))
        crops, problem = [], ""
        for file in itertools.islice(spread, MAX_PHOTOS):
            try:
                photo = LazyPhoto(file)
                is_crop = self.aligned or has_crop_size(photo, size)
            except FacekitError as error:
                problem = f" ({error})"
                continue
            # Outside the handlers, since a detector that cannot be loaded is no fault of one photo.
            detector = None if is_crop else self.pipeline.detector
            try:
                face = detector and most_prominent(detector.detect(photo), photo)
                crops.append(align(photo, face.landmarks, size) if face else crop_of(photo, size))
            except FacekitError as error:
                problem = f" ({error})"
            if len(crops) == MAX_FACES:
                break
        if len(crops) < 2:
            raise FacekitError(f"{self.folder}: has {len(crops)} usable faces; give {MIN_PEOPLE} or more{problem}")
        return np.stack(crops)


@dataclass(frozen=True)
class Imported:
    model: ModelFile
    # Where the convention comes from, and how far it was checked.
    basis: str


def import_file(
    source: str, stated: Stated, faces: Faces | None, embedding: str | None, threads: int, **facts: Any
) -> Imported:
    """`facts` go into the card."""
    published = read_onnx(source)
    if not (stated.has_scaling or faces) and (stated.fields or CARD_KEY not in metadata(published)):
        raise FacekitError(
            f"{source}: does not say how it wants its pixels; give --images DIR to find out, a --preset, "
            "or --mean and --std"
        )
    if not (stated.has_scaling or faces):
        card = ModelCard.from_json(metadata(published)[CARD_KEY], source)
        if card.task == DETECTION or card.quantised:
            return Imported(ModelFile.in_memory(published, replace(card, **facts)), "as its own card says")
        kept = vars(card) | {"lineage": (*card.lineage, fingerprint_of(published, card).hex())}
        return _imported(Foreign(published, source, "arcface", embedding), "as its own card says", kept | facts)
    foreign = Foreign(published, source, stated.preset or "arcface", embedding)
    convention = Convention.of(foreign.card_with(**stated.fields))
    if foreign.card.task == DETECTION:
        if faces:
            raise FacekitError(f"{source}: --images checks only recognisers; leave it out for a detector")
        return _imported(foreign, "as stated" if stated.fields else "by its preset", facts | asdict(convention))
    run, size = runner(foreign.model, "ORT_ENABLE_ALL"), foreign.card.crop_size

    def embed(images: np.ndarray) -> np.ndarray:
        return np.stack([outputs[0] for outputs in ordered_map(run, images[:, None], threads)])

    if faces:
        crops = faces.crops(size)
        convention, basis = _by_faces(ConventionSearch(embed, crops), convention, stated, f"{len(crops)} faces", source)
    else:
        basis = "since its graph scales such pixels" if foreign.scales_itself and not stated.fields else "as stated"
        basis += ". That has not been checked on faces, and a wrong choice costs accuracy: add --images DIR to check it"
    by_preset = stated.preset and stated.mean is None and stated.std is None
    if by_preset and ConventionSearch(embed, drawn_faces(DRAWN_FACES, size)).is_broken(convention):
        raise FacekitError(
            f"{source}: does not work with the {stated.preset} preset's `{convention}`; give --images DIR in place of "
            "the preset to find what it wants, or state --mean and --std"
        )
    return _imported(foreign, basis, facts | asdict(convention))


def _by_faces(
    search: ConventionSearch, convention: Convention, stated: Stated, faces: str, source: str
) -> tuple[Convention, str]:
    """Check what was stated, and find the rest."""
    colour_is_open = not (stated.preset or stated.colour)
    if not stated.has_scaling:
        finding = search.find([usual.in_order(convention.colour) for usual in USUAL], colour_is_open)
        return _certain(finding, faces, source), f"as found on {faces}"
    # Stated numbers are in the model's own order, whichever that is.
    order = (
        search.either(convention, replace(convention, colour="BGR")) if colour_is_open else Finding(convention, None)
    )
    if better := search.clearly_better_than(order.best):
        raise FacekitError(f"{source}: `{order.best}` is wrong for it; on {faces}, `{better}` is clearly better")
    convention = _certain(order, faces, source)
    if doubt := search.find([convention], either_colour=False).doubt:
        return convention, f"as stated. That could not be checked on {faces}: {doubt}"
    return convention, f"as stated; on {faces}, no usual convention is clearly better"


def _certain(finding: Finding, faces: str, source: str) -> Convention:
    if finding.doubt:
        raise FacekitError(
            f"{source}: cannot tell from {faces} how it wants its pixels: {finding.doubt}. "
            "Give clear photos of a dozen people or more, or state --colour, --mean and --std"
        )
    return finding.best


def _imported(foreign: Foreign, basis: str, fields: dict[str, Any]) -> Imported:
    return Imported(ModelFile(foreign.content(**fields), str(foreign.source), cacheable=False), basis)
