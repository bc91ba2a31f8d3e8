"""Giving another project's ONNX file a card."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from facekit.core.card import DETECTION, RECOGNITION, ModelCard
from facekit.core.errors import FacekitError, first_line
from facekit.core.files import PathLike
from facekit.runtime.constants import dequantise_weights
from facekit.runtime.onnx_file import with_card
from facekit.runtime.onnx_run import runner
from facekit.runtime.onnx_shapes import dimensions, free_shapes, image_input

_DETECTOR = ModelCard("", DETECTION, input_size=None, alignment=None)
# Each preset's card, and how many outputs such a model has.
PRESETS = {
    "arcface": (ModelCard(""), 1),
    "sface": (ModelCard("", mean=0, std=1), 1),
    "yunet": (replace(_DETECTOR, family="yunet", colour="BGR", mean=0, std=1), 12),
    "scrfd": (replace(_DETECTOR, family="scrfd", std=128), 9),
}


def with_preset(model: onnx.ModelProto, path: PathLike, preset: str, **facts: Any) -> bytes:
    if preset not in PRESETS:
        raise FacekitError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    card, outputs = PRESETS[preset]
    if len(model.graph.output) != outputs:
        raise FacekitError(f"{path}: has {len(model.graph.output)} outputs, where a {preset} model has {outputs}")
    try:
        dequantise_weights(model)
        _, channels, height, width = dimensions(image_input(model))
        if channels != 3:
            raise ValueError("expected an input of shape [batch, 3, height, width]")
        card = replace(card, **facts)
        if card.task == RECOGNITION:
            card = replace(card, input_size=(height or 112, width or 112))
            # InsightFace's MXNet models scale their input themselves.
            if [node.op_type for node in model.graph.node if node.op_type not in ("Constant", "Identity")][:2] == [
                "Sub",
                "Mul",
            ]:
                card = replace(card, mean=0, std=1)
        free_shapes(model, card.input_size)
        runner(model)(np.zeros((2, 3, *card.crop_size) if card.task == RECOGNITION else (1, 3, 64, 96), np.float32))
    except Exception as error:  # The runtime's exceptions share no base class.
        raise FacekitError(f"{path}: does not run as a {preset} model: {first_line(error)}") from error
    return with_card(model, card)
