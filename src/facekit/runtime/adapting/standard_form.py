"""All the edits in their order, checked by running the result.

An edit that a graph does not need leaves it byte for byte, because galleries know a model by a hash of its graph.
"""

import numpy as np
import onnx
import onnx.inliner

from facekit.runtime.adapting.batches import free_batch
from facekit.runtime.adapting.floats import to_floats
from facekit.runtime.adapting.structure import cancel_transposes, keep_embedding, sort_nodes, take_channels_first
from facekit.runtime.onnx_run import runner
from facekit.runtime.onnx_shapes import (
    dimensions,
    drop_other_inputs,
    free_batch_and_widths,
    free_picture_size,
    image_input,
)
from facekit.runtime.rewrites.table import undo_rewrites

DEFAULT_SIDE = 112
# The largest difference between two forms of a graph, as a share of the largest output.
TOLERANCE = 1e-3


def adapt_detector(model: onnx.ModelProto) -> None:
    _adapt_input(model)
    free_picture_size(model)
    runner(model)(np.zeros((1, 3, 96, 128), np.float32))


def adapt_recogniser(model: onnx.ModelProto, embedding: str | None) -> tuple[int, int]:
    """Returns the height and width of its input."""
    transposed = _adapt_input(model)
    batch, _, height, width = dimensions(image_input(model))
    size = (height or DEFAULT_SIDE, width or DEFAULT_SIDE)
    shape = (batch or 1, 3, *size)
    keep_embedding(model, shape, embedding)
    free_batch_and_widths(model, size)
    images = np.random.default_rng(0).random((max(batch, 2), *shape[1:]), np.float32)
    run = runner(model)
    chunks = np.split(images, len(images) // shape[0])
    expected = np.concatenate([run(chunk)[0].reshape(len(chunk), -1) for chunk in chunks])
    del run
    if not np.isfinite(expected).all():
        raise ValueError("its outputs are not finite, so its weights are damaged")
    if not _takes_any_batch(model, images, expected):
        free_batch(model, shape)
        _check_batches(model, images, expected)
    if transposed:
        cancel_transposes(model)
        _check_batches(model, images, expected)
    return size


def _adapt_input(model: onnx.ModelProto) -> bool:
    if model.functions:
        model.CopyFrom(onnx.inliner.inline_local_functions(model))
    sort_nodes(model.graph)
    drop_other_inputs(model)
    undo_rewrites(model)
    to_floats(model)
    return take_channels_first(model)


def _takes_any_batch(model: onnx.ModelProto, images: np.ndarray, expected: np.ndarray) -> bool:
    """A batch that is written into a reshape can mix two faces without any error, so compare the values."""
    try:
        run = runner(model)
        found = [run(images[:count])[0].reshape(count, expected.shape[1]) for count in (1, 2)]
    except ValueError:
        return False
    return all(np.abs(x - expected[: len(x)]).max() <= TOLERANCE * np.abs(expected).max() for x in found)


def _check_batches(model: onnx.ModelProto, images: np.ndarray, expected: np.ndarray) -> None:
    if not _takes_any_batch(model, images, expected):
        raise ValueError(
            "its outputs change with the size of the batch; export it in evaluation mode and with a free batch"
        )
