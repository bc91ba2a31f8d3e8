import contextlib
import io
import logging
import warnings
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from facekit.core.errors import FacekitError, first_line

OPSET = 18


def trace(
    module: nn.Module, examples: dict[str, Tensor], outputs: Sequence[str], free_axes: Sequence[Sequence[int]]
) -> onnx.ModelProto:
    """Export a module with torch's own exporter. `free_axes` lists, for each input, the axes of any size."""
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free_axes)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                tuple(examples.values()),
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_shapes=shapes,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FacekitError(f"torch cannot export this model: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    model = program.model_proto
    # These hold stack traces, with the paths of the machine that exported.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return model
