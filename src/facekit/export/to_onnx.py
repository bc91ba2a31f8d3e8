"""A model as one ONNX file with its card, checked against torch."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.export.tracing import trace
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.models.onnx_graph.writer import write_graph
from facekit.network import InputShape, Network, is_checkpoint
from facekit.runtime.agreement import agreement
from facekit.runtime.engine import Compute, Engine
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import free_batch_and_widths, free_picture_size
from facekit.runtime.samples import sample_pixels
from facekit.runtime.sessions.base import Choice

MIN_AGREEMENT = 0.9999


def to_onnx(network: Network) -> ModelFile:
    shape = InputShape.of(network.card)
    if isinstance(network.module, OnnxGraph):
        return ModelFile.in_memory(write_graph(network.module, shape.declared), network.card)
    module = copy.deepcopy(network.module).cpu().eval().to(memory_format=torch.contiguous_format)
    free = [axis for axis, size in enumerate(shape.declared) if isinstance(size, str)]
    # torch takes an axis of one for a fixed one.
    example = torch.zeros(2 if 0 in free else 1, 3, *shape.small)
    with torch.no_grad():
        found = module(example)
    names = [f"output_{index}" for index in range(len(found))] if isinstance(found, tuple) else ["embedding"]
    model = trace(module, {"input": example}, names, [free])
    if 0 in free:
        free_batch_and_widths(model, shape.small)
    else:
        free_picture_size(model)
    return ModelFile.in_memory(model, network.card)


@torch.no_grad()
def check_against_torch(
    model: ModelFile, network: Network, runtimes: Sequence[str] = ("onnxruntime", "openvino")
) -> None:
    """Every output by itself, at two shapes of input. A detector's pictures hold faces, so its scores count."""
    feeds = [sample_pixels(network.card, x[0], x[1:]) for x in InputShape.of(network.card).trials]
    # On the CPU, since a GPU's TF32 convolutions are themselves less exact than the bar.
    reference = replace(network, module=copy.deepcopy(network.module).cpu().eval())
    expected = [reference.module(reference.inputs(feed)) for feed in feeds]
    for runtime in runtimes:
        # As it is written. Rewrites are checked against that whenever they are chosen.
        engine = Engine(model, Compute(), Choice(runtime, "fp32"))
        for feed, outputs in zip(feeds, expected, strict=True):
            wanted = [x.numpy() for x in (outputs if isinstance(outputs, tuple) else [outputs])]
            least = agreement(*([x.reshape(len(feed), -1) for x in side] for side in (wanted, engine.run(feed))))
            if not least >= MIN_AGREEMENT:
                raise FacekitError(f"{model.source}: differs from torch on {runtime} (agreement {least:.5f})")


def export(network: Network) -> ModelFile:
    model = to_onnx(network)
    check_against_torch(model, network)
    return model


def load_checked(source: PathLike) -> tuple[Network, ModelFile | None]:
    """A network and, unless it is a checkpoint, its ONNX file, which torch has been shown to run faithfully."""
    if is_checkpoint(source):
        return Network.load(source), None
    model = ModelFile.open(source)
    network = Network.from_onnx(model)
    check_against_torch(model, network, ["onnxruntime"])
    return network, model


def load_parent(source: PathLike) -> tuple[Network, ModelFile]:
    """A network to change, and the file that stands for it: the user's own, which is the one that galleries know.

    It is exported in any case, which proves before any work that the result can be written.
    """
    network, original = load_checked(source)
    exported = export(network)
    return network, original or exported
