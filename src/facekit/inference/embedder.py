import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np

from facekit.core.alignment import align
from facekit.core.card import RECOGNITION
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.image import ImageSource, LazyPhoto, read_crop
from facekit.core.parallel import ordered_map, progress
from facekit.inference.quality import Judge, non_faces
from facekit.runtime.engine import Compute, Engine
from facekit.runtime.model_file import ModelFile, ModelSource

BATCH = 32


class Embedder:
    """From aligned crops to unit vectors, and to a verdict on whether each can be trusted."""

    def __init__(self, model: ModelSource | None = None, compute: Compute | None = None) -> None:
        self.model = ModelFile.open(model, RECOGNITION)
        self.engine = Engine(self.model, compute or Compute())
        self.size = self.model.card.crop_size

    def for_workers(self) -> Self:
        twin = copy.copy(self)
        twin.engine = self.engine.for_workers()
        return twin

    @cached_property
    def dimension(self) -> int:
        # From the cache, so that a folder's workers do not load the model a second time.
        blank = np.zeros((1, *self.size, 3), np.uint8)
        return int(self.model.derived(("dimension",), lambda: b"%d" % self._raw(blank).shape[1]))

    @cached_property
    def judge(self) -> Judge:
        pictures = non_faces(self.size)
        key = ("non-faces", int(pictures.sum()), self.engine.choice)
        raw = self.model.derived(key, lambda: self._raw(pictures).astype("<f4").tobytes())
        return Judge.of(self.model.card, np.frombuffer(raw, "<f4").reshape(len(pictures), -1))

    def embed(self, crops: np.ndarray, flip: bool = False) -> np.ndarray:
        """`crops` is uint8 RGB, [face, height, width, 3]. With `flip`, the mirror image's embedding is added."""
        return self.embed_with_lengths(crops, flip)[0]

    def embed_with_lengths(self, crops: np.ndarray, flip: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The unit vectors, and the lengths that the model gave them."""
        if not len(crops):
            return np.zeros((0, self.dimension), np.float32), np.zeros(0, np.float32)
        raw = self._raw(crops)
        raw = (raw + self._raw(np.ascontiguousarray(crops[:, :, ::-1]))) / 2 if flip else raw
        lengths = np.sqrt(np.square(raw).sum(1))
        if not np.isfinite(lengths).all():
            raise FacekitError(f"{self.model.source}: gives embeddings that are not finite; its weights are damaged")
        return raw / np.maximum(lengths, 1e-12)[:, None], lengths

    def crops(self, photo: LazyPhoto, faces: list[Face]) -> np.ndarray:
        # Smallest first: if one needs the photo decoded more finely, all get that.
        crops = {face: align(photo, face.landmarks, self.size) for face in sorted(faces, key=lambda x: x.size)}
        return np.array([crops[face] for face in faces])

    def assess(self, photo: LazyPhoto, faces: list[Face]) -> tuple[list[Face], np.ndarray]:
        """The faces with their quality, and their embeddings."""
        return self.assess_crops(self.crops(photo, faces), faces)

    def assess_crops(self, crops: np.ndarray, faces: list[Face], flip: bool = False) -> tuple[list[Face], np.ndarray]:
        embeddings, lengths = self.embed_with_lengths(crops, flip)
        return [self.judge.judged(*x) for x in zip(faces, crops, embeddings, lengths.tolist(), strict=True)], embeddings

    def embed_all(self, crops: Sequence[ImageSource], flip: bool = False) -> np.ndarray:
        """Read and embed many aligned crops, on all threads."""
        worker = self.for_workers()

        def work(start: int) -> np.ndarray:
            return worker.embed(np.stack([read_crop(crop, self.size) for crop in crops[start : start + BATCH]]), flip)

        starts = range(0, len(crops), BATCH)
        batches = ordered_map(work, starts, self.engine.compute.threads)
        return np.concatenate(list(progress(batches, "Embedding", len(starts))))

    def _raw(self, crops: np.ndarray) -> np.ndarray:
        return self.engine.run(crops)[0].reshape(len(crops), -1)
