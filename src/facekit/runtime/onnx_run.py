"""Running a graph just as it is written, to learn about it. Inference proper goes through `sessions`."""

from collections.abc import Callable

import numpy as np
import onnx

from facekit.core.errors import first_line

Runner = Callable[[np.ndarray], list[np.ndarray]]


def runner(model: onnx.ModelProto) -> Runner:
    """A function from the graph's one input to its outputs. Both raise ValueError if the graph does not run."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # The runtime's exceptions share no base class.
        raise ValueError(first_line(error)) from error

    def run(images: np.ndarray) -> list[np.ndarray]:
        try:
            return session.run(None, {session.get_inputs()[0].name: images})
        except Exception as error:
            raise ValueError(first_line(error)) from error

    return run
