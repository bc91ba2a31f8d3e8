"""A model as one ONNX file with its card, checked against torch."""

import copy
from dataclasses import replace

import numpy as np
import torch

from facekit.core.errors import FacekitError
from facekit.export.tracing import trace
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.models.onnx_graph.writer import write_graph
from facekit.network import Network
from facekit.pruning.probe import unit_embedding
from facekit.runtime.engine import Compute, Engine
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_shapes import free_shapes
from facekit.runtime.samples import sample_pixels

MIN_COSINE = 0.9999


def to_onnx(network: Network) -> ModelFile:
    size = network.card.input_size
    if isinstance(network.module, OnnxGraph):
        model = write_graph(network.module, ["batch", 3, *size] if size else [1, 3, "height", "width"])
    else:
        module = copy.deepcopy(network.module).cpu().eval().to(memory_format=torch.contiguous_format)
        if size:
            model = trace(module, {"input": torch.zeros(2, 3, *size)}, ["embedding"], [[0]])
        else:
            example = torch.zeros(1, 3, 96, 128)
            outputs = [f"output_{index}" for index in range(len(module(example)))]
            model = trace(module, {"input": example}, outputs, [[2, 3]])
        free_shapes(model, size)
    return ModelFile.in_memory(model, network.card)


@torch.no_grad()
def check_against_torch(model: ModelFile, network: Network) -> None:
    """Both runtimes: a recogniser at batch 1 and 5, and a detector at two sizes."""
    pixels = sample_pixels(network.card, 5)
    feeds = [pixels[:1], pixels] if network.card.input_size else [pixels[:1, :256, :320], pixels[1:2, :160, :96]]
    # On the CPU, since a GPU's TF32 convolutions are themselves less exact than the bar.
    reference = replace(network, module=copy.deepcopy(network.module).cpu().eval())
    expected = [reference.module(reference.inputs(feed)) for feed in feeds]
    for runtime in ("onnxruntime", "openvino"):
        engine = Engine(model, Compute(runtime=runtime, precision="fp32"))
        for feed, outputs in zip(feeds, expected, strict=True):
            wanted = outputs if isinstance(outputs, tuple) else [outputs]
            found = map(torch.tensor, engine.run(np.ascontiguousarray(feed)))
            a, b = (unit_embedding(torch.cat([x.reshape(len(feed), -1) for x in side], 1)) for side in (found, wanted))
            if not (cosine := float((a * b).sum(1).min())) >= MIN_COSINE:
                raise FacekitError(f"{model.source}: the export differs from torch on {runtime} (cosine {cosine:.5f})")


def export(network: Network) -> ModelFile:
    model = to_onnx(network)
    check_against_torch(model, network)
    return model
