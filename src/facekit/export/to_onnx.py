"""A recogniser as one ONNX file with its card, checked against torch."""

import copy

import numpy as np
import torch

from facekit.core.errors import FacekitError
from facekit.core.onnx_shapes import free_shapes
from facekit.export.tracing import trace
from facekit.inference.embedder import Embedder
from facekit.inference.engine import Compute
from facekit.inference.model_file import ModelFile
from facekit.inference.tuning import sample_pixels
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.models.onnx_graph.writer import write_graph
from facekit.network import Network
from facekit.pruning.probe import evaluating, unit_embedding

MIN_COSINE = 0.9999


def to_onnx(network: Network) -> ModelFile:
    size = network.card.crop_size
    if isinstance(network.module, OnnxGraph):
        model = write_graph(network.module, ["batch", 3, *size])
    else:
        module = copy.deepcopy(network.module).cpu().eval().to(memory_format=torch.contiguous_format)
        model = trace(module, {"input": torch.zeros(2, 3, *size)}, ["embedding"], [[0]])
        free_shapes(model, size)
    return ModelFile.in_memory(model, network.card)


def check_against_torch(model: ModelFile, network: Network) -> None:
    """Both runtimes, at batch 1 and 5."""
    crops = sample_pixels(network.card, 5)
    with evaluating(network.module), torch.no_grad():
        expected = unit_embedding(network.module(network.inputs(crops))).cpu().numpy()
    for runtime in ("onnxruntime", "openvino"):
        embedder = Embedder(model, Compute(runtime=runtime, precision="fp32"))
        cosine = min(float(np.sum(embedder.embed(crops[:count]) * expected[:count], axis=1).min()) for count in (1, 5))
        if not cosine >= MIN_COSINE:
            raise FacekitError(f"{model.source}: the export differs from torch on {runtime} (cosine {cosine:.5f})")


def export(network: Network) -> ModelFile:
    model = to_onnx(network)
    check_against_torch(model, network)
    return model
