"""Runtimes as a program without facekit opens them: with their default settings, but for the number of threads."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

Forward = Callable[[np.ndarray], Sequence[np.ndarray]]


def _onnxruntime(content: bytes, outputs: list[str], threads: int | None) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    # Rivals take turns, and one's idle threads would spin through the next one's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: session.run(outputs, {name: images})


def _openvino(content: bytes, outputs: list[str], threads: int | None) -> Forward:
    from facekit.runtime.sessions.openvino import core

    compiled = core().compile_model(core().read_model(content), "CPU", {"INFERENCE_NUM_THREADS": threads or 0})
    return lambda images: compiled(images).to_tuple()


def _opencv(content: bytes, outputs: list[str], threads: int | None) -> Forward:
    net = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))

    def forward(images: np.ndarray) -> Sequence[np.ndarray]:
        usual = cv2.getNumThreads()
        cv2.setNumThreads(threads or usual)
        try:
            net.setInput(images)
            return net.forward(outputs)
        finally:
            cv2.setNumThreads(usual)

    return forward


TARGETS = {"onnxruntime": _onnxruntime, "openvino": _openvino, "opencv": _opencv}
