"""Running a graph just as it is written, to learn about it. Inference proper goes through `sessions`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from facekit.core.errors import first_line

Runner = Callable[[np.ndarray], list[np.ndarray]]


def load_graph(model: onnx.ModelProto, optimised_copy: Path | None = None, **settings: Any) -> Any:
    """An ONNX Runtime session. With `optimised_copy`, it applies its basic optimisations and writes the result."""
    import onnxruntime

    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if optimised_copy else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(optimised_copy or "")
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], **settings)
    except Exception as error:  # The runtime's exceptions share no base class.
        raise ValueError(first_line(error)) from error


def runner(model: onnx.ModelProto) -> Runner:
    """A function from the graph's one input to its outputs. Both raise ValueError if the graph does not run."""
    session = load_graph(model)

    def run(images: np.ndarray) -> list[np.ndarray]:
        try:
            return session.run(None, {session.get_inputs()[0].name: images})
        except Exception as error:
            raise ValueError(first_line(error)) from error

    return run
