"""MTCNN as an ONNX file, from the weights that facenet-pytorch installs."""

import torch
from facenet_pytorch.models.mtcnn import ONet, PNet, RNet
from torch import Tensor, nn

from facekit.core.card import DETECTION, ModelCard
from facekit.export.tracing import trace
from facekit.runtime.model_file import ModelFile

CARD = ModelCard(
    "mtcnn",
    DETECTION,
    family="mtcnn",
    input_size=None,
    std=128,
    alignment=None,
    licence="MIT",
    training_data="WIDER FACE and CelebA",
    parent="facenet-pytorch",
)
_OUTPUTS = (
    "propose_shifts",
    "propose_scores",
    "refine_shifts",
    "refine_scores",
    "output_shifts",
    "output_points",
    "output_scores",
)


class _Stages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.propose, self.refine, self.output = PNet(), RNet(), ONet()

    def forward(self, propose: Tensor, refine: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        return *self.propose(propose), *self.refine(refine), *self.output(output)


def export_mtcnn() -> ModelFile:
    examples = {
        "propose": torch.zeros(2, 3, 60, 80),
        "refine": torch.zeros(3, 3, 24, 24),
        "output": torch.zeros(4, 3, 48, 48),
    }
    return ModelFile.in_memory(trace(_Stages().eval(), examples, _OUTPUTS, [[0, 2, 3], [0], [0]]), CARD)
