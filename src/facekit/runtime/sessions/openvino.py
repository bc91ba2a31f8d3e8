import functools
import io
import threading
from typing import Any

import numpy as np
import openvino

from facekit.core.cache import cpu_identity
from facekit.runtime.model_file import ModelFile
from facekit.runtime.sessions.base import Session


@functools.cache
def core() -> Any:
    return openvino.Core()


def has_bfloat16() -> bool:
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoSession(Session):
    """Runs one picture at a time: that stays in cache, and a result never depends on its neighbours."""

    def __init__(self, model: ModelFile, precision: str, threads: int, shared: bool) -> None:
        super().__init__(model, precision, threads, shared)
        self._compiled = self._compile(model.card.input_size)
        self._local = threading.local()

    def settings(self) -> dict[str, Any]:
        return {
            # Left alone, it picks bfloat16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": "bf16" if self.precision == "bf16" else "f32",
            "INFERENCE_NUM_THREADS": self.threads,
            "NUM_STREAMS": self.threads if self.shared else 1,
            "ENABLE_CPU_PINNING": False,
        }

    def read(self, size: tuple[int, ...] | None) -> Any:
        graph = core().read_model(self.model.runnable(self.precision))
        graph.reshape([1, *(size or (-1, -1)), 3])
        return graph

    def _compile(self, size: tuple[int, ...] | None) -> Any:
        compiled = None

        def export() -> bytes:
            nonlocal compiled
            compiled = core().compile_model(self.read(size), "CPU", self.settings())
            return compiled.export_model().getvalue() if self.model.cacheable else b""

        key = ("compiled", openvino.__version__, cpu_identity(), self.precision, self.settings(), size)
        stored = self.model.derived(key, export)
        return compiled or core().import_model(io.BytesIO(stored), "CPU", self.settings())

    def run(self, pixels: np.ndarray) -> list[np.ndarray]:
        if not hasattr(self._local, "request"):
            self._local.request = self._compiled.create_infer_request()
        request = self._local.request
        results = [request.infer(pixels[i : i + 1], share_inputs=True).to_tuple() for i in range(len(pixels))]
        return list(results[0]) if len(results) == 1 else [np.concatenate(x) for x in zip(*results, strict=True)]
