"""int8 from any ONNX recogniser, with no torch."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from facekit.core.errors import FacekitError, first_line
from facekit.core.image import read_crop
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import image_input

# Scales for each channel came with this opset.
OPSET = 13
BATCH = 8


class _Crops(quantization.CalibrationDataReader):
    def __init__(self, name: str, model: ModelFile, crops: Sequence[str]) -> None:
        self.name, self.card = name, model.card
        self.batches = (crops[start : start + BATCH] for start in range(0, len(crops), BATCH))

    def get_next(self) -> dict[str, np.ndarray] | None:
        if not (batch := next(self.batches, None)):
            return None
        pixels = np.stack([read_crop(crop, self.card.crop_size) for crop in batch])
        pixels = pixels[..., ::-1] if self.card.colour == "BGR" else pixels
        return {self.name: ((pixels.transpose(0, 3, 1, 2) - self.card.mean) / self.card.std).astype(np.float32)}


def quantise(model: ModelFile, crops: Sequence[str], name: str) -> ModelFile:
    if model.card.quantised:
        raise FacekitError(f"{model.source}: is already quantised")
    graph = model.parse()
    weighted = ["Conv", "Gemm", "MatMul"]
    # It advises its own preprocessing on the root logger.
    logging.disable(logging.WARNING)
    try:
        if graph.opset_import[0].version < OPSET:
            graph = onnx.version_converter.convert_version(graph, OPSET)
            graph.ir_version = max(graph.ir_version, 7)
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            onnx.save(graph, source)
            quantization.quantize_static(
                source,
                target,
                _Crops(image_input(graph).name, model, crops),
                op_types_to_quantize=weighted,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                # Only what enters a layer is rounded, so that its activation fuses into it.
                extra_options={
                    "OpTypesToExcludeOutputQuantization": weighted,
                    "QuantizeBias": False,
                    "CalibMovingAverage": True,
                    "CalibMovingAverageConstant": 0.1,
                },
            )
            graph = onnx.load(target)
    except (RuntimeError, ValueError) as error:
        raise FacekitError(f"{model.source}: cannot be quantised: {first_line(error)}") from error
    finally:
        logging.disable(logging.NOTSET)
    del graph.graph.value_info[:]
    return ModelFile.in_memory(graph, replace(model.card.child(name), quantised=True))
