"""What pruning needs to know of a recogniser."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from facekit.data.dataset import CropDataset
from facekit.evaluation.protocols import PairSet
from facekit.evaluation.verification import Evaluation
from facekit.network import Network
from facekit.pruning.embedding_probe import embedding_probe
from facekit.pruning.probe import Batch, Probe, evaluating, unit_embedding

BATCH = 32


@torch.no_grad()
def embed_crops(network: Network, images: Sequence[Any]) -> np.ndarray:
    crops = CropDataset(images, network.card.crop_size)
    batches = (crops.batch(indices.tolist())[0] for indices in torch.arange(len(crops)).split(BATCH))
    with evaluating(network.module):
        return torch.cat([unit_embedding(network.module(network.inputs(batch))).cpu() for batch in batches]).numpy()


def recognition_probe(
    network: Network,
    batches: Sequence[Batch],
    stream: Callable[[], Iterator[Tensor]],
    validation: PairSet | Sequence[str] | None = None,
    head: nn.Module | None = None,
) -> Probe:
    """Without `validation` pairs, accuracy is agreement with the network. With no `head`, no label is used."""

    def labelled_loss(model: nn.Module, batch: Batch) -> Tensor:
        assert head is not None
        with evaluating(head):
            return head(model(batch[0]), torch.as_tensor(batch[1], device=batch[0].device))

    def evaluate(model: nn.Module) -> float:
        assert validation is not None
        if isinstance(validation, PairSet):
            return Evaluation("", validation, embed_crops(replace(network, module=model), validation.images)).accuracy
        return float((embed_crops(replace(network, module=model), validation) * original()).sum(1).mean())

    original = functools.cache(lambda: embed_crops(network, validation))  # type: ignore[arg-type]

    probe = embedding_probe(network.module, batches, stream)
    return replace(
        probe, loss=labelled_loss if head else probe.loss, evaluate=evaluate if validation else probe.evaluate
    )
