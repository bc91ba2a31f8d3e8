"""A probe for any model that gives embeddings. It needs no labels."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from facekit.pruning.allocation.damage import measured_damage
from facekit.pruning.probe import Batch, Probe, unit_embedding


def instance_loss(model: nn.Module, batch: Batch) -> Tensor:
    """A task that needs no labels: find each face's degraded mirror image among those of the batch."""
    images = batch[0]
    degraded = functional.interpolate(functional.avg_pool2d(images.flip(3), 3), images.shape[2:], mode="bilinear")
    cosines = unit_embedding(model(images)) @ unit_embedding(model(degraded)).T
    # A low scale keeps the softmax, and so the gradient, from saturating.
    return functional.cross_entropy(8 * cosines, torch.arange(len(images), device=images.device))


def embedding_probe(parent: nn.Module, batches: Sequence[Batch], stream: Callable[[], Iterator[Tensor]]) -> Probe:
    """A model's accuracy is the mean cosine between its embeddings and the parent's."""

    def agreement(model: nn.Module) -> float:
        # Between unit vectors, the squared distance is 2 - 2 cos.
        return 1 - measured_damage(model, parent, probe) / 2

    probe = Probe(batches, instance_loss, agreement, stream)
    return probe
