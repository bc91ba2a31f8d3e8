"""Quantising a model: as many layers in 8 bits as its outputs can bear."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from facekit.core.errors import FacekitError, first_line
from facekit.core.image import ImageSource, read_crop
from facekit.core.parallel import progress
from facekit.runtime.constants import fold_constants
from facekit.runtime.conventions import Convention
from facekit.runtime.int8.layers import Layer, find_layers, gemm_to_convolution, with_roundings
from facekit.runtime.int8.rounding import Rounding
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_run import runner
from facekit.runtime.onnx_shapes import opset_of
from facekit.runtime.preprocessing import plain_graph
from facekit.runtime.rewrites.folding import fold_into_convolutions
from facekit.runtime.rewrites.pointwise import linear_to_convolution

# Scales for each channel came with this opset.
OPSET = 13
# How many positions of each layer's input are sampled, over all the faces.
SAMPLES = 4096
# Faces that are kept out of the ranges to judge the whole model by, and how many of those judge each layer.
JUDGING_FACES, FACES_A_LAYER = 32, 8


@dataclass(frozen=True)
class Quantised:
    model: ModelFile
    # The names of the layers in 8 bits, and of those that were too sensitive.
    rounded: list[str]
    in_floats: list[str]
    # Those of `rounded` that are no 1x1 convolutions.
    light: list[str]


def quantise(model: ModelFile, crops: Sequence[ImageSource], name: str, aim: float = 0.995) -> Quantised:
    """`aim` is the mean cosine to the float model's embeddings that is to be kept on these aligned crops."""
    faces = Convention.of(model.card).apply(np.stack([read_crop(crop, model.card.crop_size) for crop in crops]))
    result = quantise_on(model, faces, aim)
    if not result.rounded:
        raise FacekitError(f"{model.source}: no layer can be in int8 at a cosine of {aim:g}, so nothing was written")
    card = replace(model.card.child(name), quantised=True)
    return replace(result, model=ModelFile.in_memory(result.model.parse(), card))


def quantise_on(model: ModelFile, inputs: np.ndarray, aim: float | None, floats: Collection[str] = ()) -> Quantised:
    """From what the graph takes. The layers named in `floats` are left out, and with an `aim`, any that cost too much.

    A model that is in int8 already starts again from its weights as floats.
    """
    judging = np.arange(len(inputs)) % max(2, len(inputs) // JUDGING_FACES) == (1 if aim else -1)
    try:
        graph = _simplified(model)
        layers = find_layers(graph)
        wanted = {key: layer for key, layer in layers.items() if layer.name not in floats}
        samples = _sample_inputs(graph, list(wanted.values()), inputs[~judging])
        roundings = {key: Rounding.fit(x.weights, samples[x.input, x.axis]) for key, x in wanted.items()}
        if aim:
            roundings = _bearable(graph, roundings, inputs[judging] if judging.any() else inputs, 1 - aim)
        result = with_roundings(graph, roundings)
    except (RuntimeError, ValueError) as error:
        raise FacekitError(f"{model.source}: cannot be quantised: {first_line(error)}") from error
    return Quantised(
        ModelFile.in_memory(result, replace(model.card, quantised=bool(roundings))),
        [layer.name for key, layer in layers.items() if key in roundings],
        [layer.name for key, layer in layers.items() if key not in roundings],
        [layer.name for key, layer in layers.items() if key in roundings and layer.light],
    )


def _simplified(model: ModelFile) -> onnx.ModelProto:
    graph = plain_graph(model)
    if opset_of(graph) < OPSET:
        graph = onnx.version_converter.convert_version(graph, OPSET)
    graph.ir_version = max(graph.ir_version, 7)
    fold_constants(graph)
    linear_to_convolution(graph)
    gemm_to_convolution(graph)
    fold_into_convolutions(graph)
    return graph


def _sample_inputs(graph: onnx.ModelProto, layers: list[Layer], faces: np.ndarray) -> dict[tuple[str, int], np.ndarray]:
    """What the layers read at random positions, as [sample, channel]."""
    tapped, random = onnx.ModelProto(), np.random.default_rng(0)
    tapped.CopyFrom(graph)
    rows: dict[tuple[str, int], list[np.ndarray]] = {(layer.input, layer.axis): [] for layer in layers}
    tapped.graph.output.extend(helper.make_empty_tensor_value_info(name) for name, _ in rows)
    run = runner(tapped)
    for face in progress(faces, "Measuring ranges", len(faces)):
        for ((_, axis), found), value in zip(rows.items(), run(face[None])[len(graph.graph.output) :], strict=True):
            positions = np.moveaxis(value, axis, -1).reshape(-1, value.shape[axis])
            found.append(positions[random.permutation(len(positions))[: -(-SAMPLES // len(faces))]])
    return {key: np.concatenate(found) for key, found in rows.items()}


def _bearable(
    graph: onnx.ModelProto, roundings: dict[str, Rounding], faces: np.ndarray, budget: float
) -> dict[str, Rounding]:
    """Leave out the layers whose rounding alone moves the embeddings most, until the rest move them within budget."""

    def embed(chosen: dict[str, Rounding], count: int) -> list[np.ndarray]:
        run = runner(with_roundings(graph, chosen))
        outputs = zip(*(run(face[None]) for face in faces[:count]), strict=True)
        tables = [np.reshape(output, (len(output), -1)).astype(np.float64) for output in outputs]
        return [rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30) for rows in tables]

    def error(chosen: dict[str, Rounding], count: int = len(faces)) -> float:
        """Of the output that moves most, where a detector has several."""
        cosines = [(a * b[:count]).sum(1).mean() for a, b in zip(embed(chosen, count), exact, strict=True)]
        return float(np.nan_to_num(1 - np.min(cosines), nan=2))

    exact = embed({}, len(faces))
    if (total := error(roundings)) <= budget:
        return roundings
    alone = {key: error({key: x}, FACES_A_LAYER) for key, x in progress(roundings.items(), "Trying", len(roundings))}
    kept = sorted(roundings, key=alone.__getitem__)
    while kept and total > budget:
        # Small errors add up, which predicts how many must go. The prediction is then checked.
        sums = np.cumsum([alone[key] for key in kept])
        kept = kept[: min(len(kept) - 1, int((sums * total <= budget * sums[-1]).sum()))]
        total = error({key: roundings[key] for key in kept})
    return {key: roundings[key] for key in kept}
