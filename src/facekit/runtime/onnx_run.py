"""Running a graph just as it is written, to learn about it. Inference proper goes through `sessions`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from facekit.core.errors import first_line

Runner = Callable[[np.ndarray], list[np.ndarray]]


def load_graph(model: onnx.ModelProto, optimisation: str, copy: Path | str = "", **more: Any) -> Any:
    """An ONNX Runtime session at that level of optimisation, which writes the optimised graph to `copy`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, optimisation)
    options.optimized_model_filepath = str(copy)
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], **more)
    except Exception as error:  # The runtime's exceptions share no base class.
        raise ValueError(first_line(error)) from error


def runner(model: onnx.ModelProto, optimisation: str = "ORT_DISABLE_ALL") -> Runner:
    """A function from the graph's one input to its outputs. Both raise ValueError if the graph does not run."""
    session = load_graph(model, optimisation)

    def run(images: np.ndarray) -> list[np.ndarray]:
        try:
            return session.run(None, {session.get_inputs()[0].name: images})
        except Exception as error:
            raise ValueError(first_line(error)) from error

    return run
