from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from facekit.pruning.probe import evaluating


@torch.no_grad()
def reestimate_batch_norm(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Replace the running statistics by plain averages over the batches, with dropout off."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm)}
    if not momenta:
        return
    with evaluating(model):
        for norm in momenta:
            norm.reset_running_stats()
            norm.training, norm.momentum = True, None
        for images in batches:
            if len(images) > 1:
                model(images)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
