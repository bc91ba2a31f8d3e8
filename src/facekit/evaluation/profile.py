"""Each layer's time on a device, as a file that can travel to the machine that prunes."""

import json
import math
import re
import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import onnx

from facekit.core.cache import cpu_name
from facekit.core.errors import FacekitError
from facekit.core.files import PathLike, read_bytes, write_bytes
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import layer_name
from facekit.runtime.sessions.base import Choice
from facekit.runtime.tuning import choose, sample_pixels

FORMAT_VERSION = 1
MAX_BYTES = 16 << 20
RUNS = 40


@dataclass(frozen=True)
class Profile:
    model: str
    device: str
    # Milliseconds of each convolution and linear layer, with whatever the runtime fused into it.
    layers: dict[str, float]
    other_ms: float
    format_version: int = FORMAT_VERSION

    def save(self, path: PathLike) -> None:
        write_bytes(path, json.dumps(asdict(self), indent=1).encode())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        try:
            values = json.loads(read_bytes(path, MAX_BYTES))
            if values["format_version"] > FORMAT_VERSION:
                raise FacekitError(f"{path}: has profile format {values['format_version']}; upgrade facekit")
            profile = cls(**values)
            if not all(0 <= time < math.inf for time in (profile.other_ms, *profile.layers.values())):
                raise ValueError("a time is negative or not finite")
            return profile
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise FacekitError(f"{path}: not a profile from `facekit bench --profile`: {error}") from error


def measure_profile(model: ModelFile, compute: Compute) -> Profile:
    choice = choose(model, compute.threads, compute.runtime, compute.precision)
    graph, names = model.parse(), {}
    # Runtimes rename what they fuse, but keep a part of one of the names. These can be found again.
    for index, node in enumerate(graph.graph.node):
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            names[f"<{index}>"] = layer_name(node)
        node.name = f"<{index}>"
    owners = _rename_values(graph.graph, names)
    marked = ModelFile.in_memory(graph, model.card)
    run = _openvino_times if choice.runtime == "openvino" else _onnxruntime_times
    layers, other = dict.fromkeys(names.values(), 0.0), 0.0
    for name, times in run(marked, choice, compute.threads).items():
        mark = re.search(r"<\d+>", name)
        if mark and mark[0] in owners:
            layers[owners[mark[0]]] += float(np.median(times))
        else:
            other += float(np.median(times))
    return Profile(model.card.name, f"{cpu_name()}, {choice}, {compute.threads} threads", layers, other)


def _rename_values(graph: onnx.GraphProto, layers: dict[str, str]) -> dict[str, str]:
    """Name each value after its node. Returns the layer that each node belongs to: the last one before it."""
    renamed = {value: f"{node.name}{value}" for node in graph.node for value in node.output if value}
    owners: dict[str, str] = {}
    for node in graph.node:
        node.input[:] = [renamed.get(value, value) for value in node.input]
        node.output[:] = [renamed.get(value, value) for value in node.output]
        if node.name in layers or owners:
            owners[node.name] = layers.get(node.name) or next(reversed(owners.values()))
    for output in graph.output:
        output.name = renamed[output.name]
    return owners


def _openvino_times(model: ModelFile, choice: Choice, threads: int) -> dict[str, list[float]]:
    from facekit.runtime.sessions.openvino import OpenVinoSession, core

    session, pixels = (
        OpenVinoSession(model, choice.precision, threads, shared=False),
        sample_pixels(model.card),
    )
    settings = session.settings() | {"PERF_COUNT": True}
    request = core().compile_model(session.read(pixels.shape[1:3]), "CPU", settings).create_infer_request()
    # Its counters hold the mean over all runs, the slow first one included.
    for _ in range(5 * RUNS):
        request.infer(pixels)
    return {entry.node_name: [entry.real_time.total_seconds() * 1000] for entry in request.profiling_info}


def _onnxruntime_times(model: ModelFile, choice: Choice, threads: int) -> dict[str, list[float]]:
    from facekit.runtime.sessions.onnxruntime import load

    pixels, times = sample_pixels(model.card), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"enable_profiling": True, "profile_file_prefix": str(Path(folder, "trace"))}
        session = load(model.runnable(choice.precision), threads, choice.runtime == "cuda", **settings)
        for _ in range(RUNS):
            session.run(None, {session.get_inputs()[0].name: pixels})
        for event in json.loads(Path(session.end_profiling()).read_bytes()):
            if event["name"].endswith("_kernel_time"):
                times[event["name"]].append(event["dur"] / 1000)
    return times
