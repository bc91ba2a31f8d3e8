import functools
import threading
import time
from typing import Any

import numpy as np
import openvino

from facekit.core.cache import cpu_identity, mapped
from facekit.core.parallel import Once
from facekit.runtime.sessions.base import Choice, Run, Session, abandon, at_fork, in_batches

# For each new picture size, OpenVINO spends about 15 ms generating code, and keeps 2 MB of it on each thread.
MAX_SHAPES = 8
# Its counters hold the mean over all runs, the slow first one included.
PROFILED_RUNS, PROFILED_SECONDS = 200, 1.0


@functools.cache
def core() -> Any:
    return openvino.Core()


def _end_idle_threads() -> None:
    """OpenVINO keeps the threads of closed models for the next model, which in a child would wait for ever.

    It lets them go whenever a Core that has loaded the CPU plugin is closed.
    """
    if core.cache_info().currsize:
        openvino.Core().get_property("CPU", "FULL_DEVICE_NAME")


def _forget_core() -> None:
    if core.cache_info().currsize:
        abandon(core())
        core.cache_clear()


at_fork(before=_end_idle_threads, after_in_child=_forget_core)


class OpenVinoSession(Session):
    """Runs one picture at a time: that stays in cache, and a result never depends on its neighbours."""

    REWRITES = ("pointwise", "siblings", "layer_norm", "gelu", "rough_gelu")

    @classmethod
    def precisions(cls) -> tuple[str, ...]:
        has_bfloat16 = "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return ("fp32", "bf16", "int8") if has_bfloat16 else ("fp32", "int8")

    def load(self) -> Run:
        size = self.model.card.input_size
        loaded, idle = self._compile(size), list[Any]()

        def infer(picture: np.ndarray) -> list[np.ndarray]:
            # Not one for each thread: a fork frees what belonged to other threads.
            try:
                request = idle.pop()
            except IndexError:
                request = loaded[0].create_infer_request()
            outputs = list(request.infer(picture, share_inputs=True).values())
            idle.append(request)
            return outputs

        run = functools.partial(in_batches, infer, size=1)
        return run if size else _for_few_shapes(run, self._without_shape_cost())

    def node_times(self, pixels: np.ndarray) -> dict[str, float]:
        settings = self._settings() | {"PERF_COUNT": True}
        compiled = core().compile_model(self._read(pixels.shape[1:3]), "CPU", settings)
        request = compiled.create_infer_request()
        end = time.monotonic() + PROFILED_SECONDS
        for run in range(PROFILED_RUNS):
            request.infer(pixels)
            if run >= PROFILED_RUNS // 10 and time.monotonic() > end:
                break
        # A fused step may have a name of OpenVINO's own making, so the nodes that went into it are named too.
        steps = compiled.get_runtime_model().get_ops()
        parts = {step.friendly_name: step.rt_info["originalLayersNames"].astype(str) for step in steps}
        return {
            f"{entry.node_name} {parts.get(entry.node_name, '')}": entry.real_time.total_seconds() * 1000
            for entry in request.profiling_info
        }

    def _settings(self) -> dict[str, Any]:
        return {
            # Left alone, it picks bfloat16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": "bf16" if self.choice.precision == "bf16" else "f32",
            "INFERENCE_NUM_THREADS": self.threads,
            "NUM_STREAMS": self.threads if self.shared else 1,
            "ENABLE_CPU_PINNING": False,
        }

    def _read(self, size: tuple[int, ...] | None) -> Any:
        graph = core().read_model(self.graph())
        graph.reshape([1, *(size or (-1, -1)), 3])
        return graph

    def _compile(self, size: tuple[int, ...] | None) -> tuple[Any, object]:
        """The compiled model, and the memory that it reads, which must live as long as it does."""
        settings = self._settings()

        def build() -> Any:
            return core().compile_model(self._read(size), "CPU", settings)

        if not self.model.cacheable:
            return build(), None
        key = ("compiled", self.model.fingerprint, openvino.__version__, cpu_identity(), self.choice, settings, size)
        # OpenVINO repacks the weights for its kernels, and then no longer reads the stored ones.
        with mapped(key, lambda: build().export_model().getvalue()) as stored:
            tensor = openvino.Tensor(np.frombuffer(stored, np.uint8), shared_memory=True)
            return core().import_model(tensor, "CPU", settings), tensor

    def _without_shape_cost(self) -> Run:
        """The same model in ONNX Runtime, which pays nothing for a new size. It is loaded when first run."""
        model, threads, shared = self.model, self.threads, self.shared

        def open_other(_: None) -> Session:
            from facekit.runtime.sessions.onnxruntime import OnnxRuntimeSession

            return OnnxRuntimeSession(model, Choice("onnxruntime", "fp32"), threads, shared)

        other = Once(open_other)
        return lambda pixels: other[None].run(pixels)


def _for_few_shapes(run: Run, otherwise: Run) -> Run:
    """`run` for the first sizes that are met, so that one size always gets the same runtime and the same result."""
    shapes: set[tuple[int, ...]] = set()
    lock = threading.Lock()

    def either(pixels: np.ndarray) -> list[np.ndarray]:
        with lock:
            if len(shapes) < MAX_SHAPES:
                shapes.add(pixels.shape[1:])
        return (run if pixels.shape[1:] in shapes else otherwise)(pixels)

    return either
