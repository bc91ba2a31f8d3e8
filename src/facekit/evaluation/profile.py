"""Each layer's time on a device, as a file that can travel to the machine that prunes."""

import json
import math
import re
from dataclasses import asdict, dataclass
from typing import Self

import onnx

from facekit.core.cache import cpu_name
from facekit.core.errors import FacekitError
from facekit.core.files import PathLike, read_bytes, write_bytes
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import WEIGHTED, layer_name
from facekit.runtime.preprocessing import plain_graph
from facekit.runtime.samples import sample_pixels
from facekit.runtime.sessions.table import open_session
from facekit.runtime.tuning import choose

FORMAT_VERSION = 1
MAX_BYTES = 16 << 20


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
    """The time of the form that runs here, rewritten or in int8, under the names of the ordinary layers."""
    choice = choose(model, compute.threads, compute.runtime, compute.precision)
    names = [layer_name(node) for node in plain_graph(model).graph.node if node.op_type in WEIGHTED]
    graph = plain_graph(model, choice.precision == "int8")
    _mark(graph.graph)
    marks = dict(zip((node.name for node in graph.graph.node if node.op_type in WEIGHTED), names, strict=True))
    owners = _owners(graph.graph, marks)
    session = open_session(ModelFile.in_memory(graph, model.card), choice, compute.threads)
    layers, other = dict.fromkeys(names, 0.0), 0.0
    for step, time in session.node_times(sample_pixels(model.card)).items():
        found = [mark for mark in re.findall(r"<\d+>", step) if mark in owners]
        if found:
            layers[owners[next((mark for mark in found if mark in marks), found[0])]] += time
        else:
            other += time
    # A few layers take no time of their own: they are constant, or fused into a neighbour.
    if 2 * sum(time == 0 for time in layers.values()) > len(layers):
        raise FacekitError(f"{model.source}: {choice} gives no time for most of its layers; try another --runtime")
    return Profile(model.card.name, f"{cpu_name()}, {choice}, {compute.threads} threads", layers, other)


def _mark(graph: onnx.GraphProto) -> None:
    """Put each node's number in its name and its outputs'. Rewrites and runtimes rename, but keep a part of these."""
    for index, node in enumerate(graph.node):
        node.name = f"<{index}>"
    renamed = {value: f"{node.name}{value}" for node in graph.node for value in node.output if value}
    for node in graph.node:
        node.input[:] = [renamed.get(value, value) for value in node.input]
        node.output[:] = [renamed.get(value, value) for value in node.output]
    for output in graph.output:
        output.name = renamed[output.name]


def _owners(graph: onnx.GraphProto, layers: dict[str, str]) -> dict[str, str]:
    """The layer that each node belongs to: the last one that its inputs came through, or else the one it feeds."""
    makers = {value: index for index, node in enumerate(graph.node) for value in node.output if value}
    sources = [[f"<{i}>" for i in sorted(makers[x] for x in node.input if x in makers)] for node in graph.node]
    owners = dict(layers)
    for node, before in zip(graph.node, sources, strict=True):
        if owned := [mark for mark in before if mark in owners]:
            owners.setdefault(node.name, owners[owned[-1]])
    for node, before in zip(reversed(graph.node), reversed(sources), strict=True):
        if node.name in owners:
            owners.update({mark: owners[node.name] for mark in before if mark not in owners})
    return owners
