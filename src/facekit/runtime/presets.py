"""Giving another project's ONNX file a card."""

from dataclasses import replace
from typing import Any

import onnx

from facekit.core.card import DETECTION, RECOGNITION, ModelCard
from facekit.core.errors import FacekitError, first_line
from facekit.runtime.adapting.standard_form import adapt_detector, adapt_recogniser
from facekit.runtime.conventions import implied_by_graph
from facekit.runtime.onnx_file import fingerprint_of, with_card
from facekit.runtime.onnx_shapes import free_batch_and_widths

_DETECTOR = ModelCard("", DETECTION, input_size=None, alignment=None)
PRESETS = {
    "arcface": ModelCard(""),
    "sface": ModelCard("", mean=0, std=1),
    "yunet": replace(_DETECTOR, family="yunet", colour="BGR", mean=0, std=1),
    "scrfd": replace(_DETECTOR, family="scrfd", std=128),
}
_DETECTOR_OUTPUTS = {"yunet": 12, "scrfd": 9}
# What ONNX's own tools raise for a graph that breaks its rules.
_BAD_GRAPH = (
    ValueError,
    TypeError,
    LookupError,
    RuntimeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


class Foreign:
    """A file's graph in our form. `card` holds its preset's convention, or the range that the graph scales from."""

    def __init__(self, model: onnx.ModelProto, source: object, preset: str, embedding: str | None = None) -> None:
        if preset not in PRESETS:
            raise FacekitError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
        self.source, self.card, self._published = source, PRESETS[preset], model
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        self.scales_itself = False
        try:
            if self.card.task == RECOGNITION:
                self._adapt_recogniser(embedding)
            elif len(model.graph.output) == _DETECTOR_OUTPUTS[preset]:
                adapt_detector(self.model)
            else:
                counts = f"{len(model.graph.output)} outputs, where a {preset} model has {_DETECTOR_OUTPUTS[preset]}"
                raise ValueError(f"it has {counts}")
        except _BAD_GRAPH as error:
            kind = "recogniser" if self.card.task == RECOGNITION else "detector"
            raise FacekitError(f"{source}: cannot be imported as a {kind}: {first_line(error)}") from error

    def _adapt_recogniser(self, embedding: str | None) -> None:
        size = adapt_recogniser(self.model, embedding)
        self.card = replace(self.card, input_size=size)
        if implied := implied_by_graph(self.model, size):
            self.card, self.scales_itself = replace(self.card, mean=implied.mean, std=implied.std), True

    def card_with(self, **facts: Any) -> ModelCard:
        try:
            return replace(self.card, **facts)
        except ValueError as error:
            raise FacekitError(f"{self.source}: {error}") from error

    def content(self, **facts: Any) -> bytes:
        """The imported file, with these fields in its card."""
        card = self.card_with(**facts)
        lineage = dict.fromkeys([*card.lineage, *self._unadapted_fingerprint(card)])
        return with_card(self.model, replace(card, lineage=tuple(lineage)))

    def _unadapted_fingerprint(self, card: ModelCard) -> list[str]:
        """Version 0.1 only freed a file's shapes, and its galleries know the model by the hash of that graph."""
        if card.task != RECOGNITION or len(self._published.graph.output) != 1:
            return []
        unadapted = onnx.ModelProto()
        unadapted.CopyFrom(self._published)
        try:
            free_batch_and_widths(unadapted, card.crop_size)
        except _BAD_GRAPH:
            return []
        return [] if unadapted.graph == self.model.graph else [fingerprint_of(unadapted, card).hex()]
