"""A model as the runtimes need it. With a warm cache, the `onnx` package is never imported."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from facekit.core.cache import cached
from facekit.core.card import DETECTION, RECOGNITION, ModelCard
from facekit.core.errors import FacekitError
from facekit.core.files import PathLike, write_bytes
from facekit.runtime.naming import read_model
from facekit.zoo.catalogue import DEFAULTS

if TYPE_CHECKING:
    import onnx

_SETTINGS = {RECOGNITION: ("recogniser", "FACEKIT_MODEL"), DETECTION: ("detector", "FACEKIT_DETECTOR")}
Given = TypeVar("Given")


def named_detector(given: Given | None) -> Given | str | None:
    """The detector that the user chose, here or in the environment. None leaves it to a default."""
    return given or os.environ.get(_SETTINGS[DETECTION][1])


class ModelFile:
    def __init__(self, content: bytes, source: str, cacheable: bool = True) -> None:
        self.content, self.source, self.cacheable = content, source, cacheable
        self._digest = hashlib.sha256(content).hexdigest() if cacheable else ""
        self.choices: dict[object, bytes] = {}

    @classmethod
    def open(cls, model: "ModelSource | None", task: str | None = None) -> "ModelFile":
        """A path, a zoo name or `hf:owner/repo`; by default, what the environment names, or else the zoo's choice."""
        noun, variable = _SETTINGS[task or RECOGNITION]
        model = model or os.environ.get(variable) or DEFAULTS[task or RECOGNITION]
        if not isinstance(model, ModelFile):
            model = cls(read_model(model), os.fspath(model))
        if model.card.task != task and task:
            raise FacekitError(f"{model.source}: is a {model.card.task} model, not a {noun}")
        return model

    @classmethod
    def in_memory(cls, model: "onnx.ModelProto", card: ModelCard) -> "ModelFile":
        from facekit.runtime.onnx_file import with_card

        return cls(with_card(model, card), card.name, cacheable=False)

    def with_card(self, **changes: Any) -> "ModelFile":
        return self.in_memory(self.parse(), replace(self.card, **changes))

    def save(self, path: PathLike) -> None:
        write_bytes(path, self.content)

    def derived(self, key: tuple[object, ...], make: Callable[[], bytes], refresh: bool = False) -> bytes:
        return cached((self._digest, *key), make, refresh) if self.cacheable else make()

    def parse(self) -> "onnx.ModelProto":
        from facekit.runtime.onnx_file import parse_onnx

        return parse_onnx(self.content, self.source)

    @cached_property
    def card(self) -> ModelCard:
        def read() -> bytes:
            from facekit.runtime.onnx_file import card_text

            return card_text(self.parse(), self.source).encode()

        return ModelCard.from_json(self.derived(("card",), read).decode(), self.source)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for files that give the same embeddings: a new threshold or name does not change it."""

        def compute() -> bytes:
            from facekit.runtime.onnx_file import fingerprint_of

            return fingerprint_of(self.parse(), self.card)

        return self.derived(("fingerprint",), compute).hex()

    def part(self, name: str, size: tuple[int, int] | None) -> "ModelFile":
        """One of several graphs in a file: that from the input `name` to the outputs that start with it."""

        def extract() -> bytes:
            import onnx.utils

            from facekit.runtime.onnx_file import with_card

            whole = self.parse()
            outputs = [output.name for output in whole.graph.output if output.name.startswith(name)]
            if not outputs:
                raise FacekitError(f"{self.source}: has no {name} stage")
            part = onnx.utils.Extractor(whole).extract_model([name], outputs)
            return with_card(part, replace(self.card, input_size=size))

        return ModelFile(self.derived(("part", name), extract), self.source, self.cacheable)


ModelSource = PathLike | ModelFile
