"""A set's photos, each with its person and the embedding of its subject."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.folders import find_files, find_people
from facekit.core.lists import is_list
from facekit.core.parallel import progress
from facekit.core.tables import read_list
from facekit.evaluation.subjects import CropSource


@dataclass(frozen=True)
class Unusable:
    path: str
    reason: str
    face: Face | None = None


@dataclass(frozen=True)
class Subjects:
    """The usable photos are in step with `people`, `faces` and `embeddings`."""

    paths: list[str]
    people: list[str]
    faces: list[Face]
    embeddings: np.ndarray
    unusable: list[Unusable]

    @cached_property
    def names(self) -> list[str]:
        return sorted(set(self.people))

    @cached_property
    def labels(self) -> np.ndarray:
        numbers = {name: number for number, name in enumerate(self.names)}
        return np.array([numbers[name] for name in self.people], int)


def list_photos(source: str, labelled: bool = True) -> list[tuple[str, str | None]]:
    """Each photo of a list, or of a folder for each person, with its person if it has one."""
    if is_list(source):
        return list(zip(*read_list(source, os.path.dirname(source)), strict=True))
    if not os.path.isdir(source):
        raise FacekitError(f"{source}: no such folder")
    files = find_files([source])
    if not labelled and all(Path(file).parent == Path(source) for file in files):
        return [(file, file) for file in files]
    people = dict(zip(*find_people(source), strict=True))
    return [(file, people.get(file, None if labelled else file)) for file in files]


def read_subjects(crops: CropSource, photos: list[tuple[str, str | None]]) -> Subjects:
    pipeline = crops.pipeline.workers
    pipeline.load(crops.aligned)
    crops.check([path for path, _ in photos])

    def embed(photo: tuple[str, str]) -> tuple[Face, np.ndarray]:
        face, crop = crops.subject(photo[0])
        (face,), (embedding,) = pipeline.embedder.assess_crops(crop[None], [face])
        return face, embedding

    named = [(path, person) for path, person in photos if person is not None]
    unusable = [Unusable(path, "is in no person's folder") for path, person in photos if person is None]
    paths: list[str] = []
    people, faces = [], []
    embeddings = np.empty((len(named), pipeline.embedder.dimension), np.float32)
    for (path, person), found in progress(pipeline.each(embed, named), "Reading", len(named)):
        if isinstance(found, FacekitError):
            unusable.append(Unusable(path, str(found).removeprefix(f"{path}: ")))
        elif found[0].problem:
            unusable.append(Unusable(path, f"the face cannot be judged: {found[0].problem}", found[0]))
        else:
            embeddings[len(paths)] = found[1]
            paths.append(path)
            people.append(person)
            faces.append(found[0])
    return Subjects(paths, people, faces, embeddings[: len(paths)], unusable)
