import json
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnxruntime

from facekit.core.card import RECOGNITION
from facekit.runtime.sessions.base import Run, Session, in_batches

PROFILED_RUNS = 40


class OnnxRuntimeSession(Session):
    REWRITES: ClassVar[tuple[str, ...]] = ("prelu", "pointwise", "siblings")
    # More faces at once fall out of the CPU's cache, and the memory that they took is never given back.
    FACES_AT_ONCE = 2

    @classmethod
    def precisions(cls) -> tuple[str, ...]:
        return "fp32", "int8"

    @classmethod
    def providers(cls) -> list[Any]:
        return ["CPUExecutionProvider"]

    @classmethod
    def open(cls, graph: bytes, threads: int, **settings: Any) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        # A detector's idle threads would spin on the cores that the recogniser needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for name, value in settings.items():
            setattr(options, name, value)
        # Its own fallback prints a banner on stdout, and then runs on the CPU unasked.
        return onnxruntime.InferenceSession(graph, options, cls.providers(), enable_fallback=False)

    def load(self) -> Run:
        # Planning one block of memory for each picture size would leave a trail of blocks that fit no other.
        one_size = self.model.card.input_size is not None
        run = _runner(self.open(self.graph(), 1 if self.shared else self.threads, enable_mem_pattern=one_size))
        return partial(in_batches, run, size=self.FACES_AT_ONCE) if self.model.card.task == RECOGNITION else run

    def node_times(self, pixels: np.ndarray) -> dict[str, float]:
        times = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            trace = str(Path(folder, "trace"))
            session = self.open(self.graph(), self.threads, enable_profiling=True, profile_file_prefix=trace)
            for _ in range(PROFILED_RUNS):
                _runner(session)(pixels)
            for event in json.loads(Path(session.end_profiling()).read_bytes()):
                if event["name"].endswith("_kernel_time"):
                    times[event["name"]].append(event["dur"] / 1000)
        return {name: statistics.median(values) for name, values in times.items()}


def _runner(session: onnxruntime.InferenceSession) -> Run:
    name = session.get_inputs()[0].name
    return lambda pixels: session.run(None, {name: pixels})
