from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from facekit.pruning.probe import evaluating


@torch.no_grad()
def reestimate_batch_norm(model: nn.Module, batches: Iterable[Tensor], frozen: Collection[nn.Module] = ()) -> None:
    """Replace the running statistics, except in `frozen` layers, by plain averages over the batches. Dropout is off."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm) and norm not in frozen}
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
