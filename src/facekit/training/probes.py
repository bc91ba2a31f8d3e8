"""What pruning needs to know of a recogniser and of this machine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from facekit.core.files import PathLike
from facekit.data.dataset import CropDataset
from facekit.evaluation.latency import time_models
from facekit.evaluation.profile import Profile, measure_profile
from facekit.evaluation.protocols import PairSet
from facekit.evaluation.verification import Evaluation
from facekit.export.to_onnx import to_onnx
from facekit.network import Network
from facekit.pruning.damage import measured_damage
from facekit.pruning.device import Device
from facekit.pruning.probe import Batch, Probe, evaluating, unit_embedding
from facekit.runtime.engine import Compute
from facekit.runtime.tuning import choose

BATCH = 32


@torch.no_grad()
def embed_crops(network: Network, images: Sequence[Any]) -> np.ndarray:
    crops = CropDataset(images, network.card.crop_size)
    batches = (crops.batch(indices.tolist())[0] for indices in torch.arange(len(crops)).split(BATCH))
    with evaluating(network.module):
        return torch.cat([unit_embedding(network.module(network.inputs(batch))).cpu() for batch in batches]).numpy()


def instance_loss(model: nn.Module, batch: Batch) -> Tensor:
    """A task that needs no labels: find each face's degraded mirror image among those of the batch."""
    images = batch[0]
    degraded = functional.interpolate(functional.avg_pool2d(images.flip(3), 3), images.shape[2:], mode="bilinear")
    cosines = unit_embedding(model(images)) @ unit_embedding(model(degraded)).T
    # A low scale keeps the softmax, and so the gradient, from saturating.
    return functional.cross_entropy(8 * cosines, torch.arange(len(images), device=images.device))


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
        if validation is None:
            # Between unit vectors, the squared distance is 2 - 2 cos.
            return 1 - measured_damage(model, network.module, probe, len(batches)) / 2
        if isinstance(validation, PairSet):
            return Evaluation("", validation, embed_crops(replace(network, module=model), validation.images)).accuracy
        return float((embed_crops(replace(network, module=model), validation) * original()).sum(1).mean())

    original = functools.cache(lambda: embed_crops(network, validation))  # type: ignore[arg-type]

    probe = Probe(batches, instance_loss if head is None else labelled_loss, evaluate, stream)
    return probe


def device_for(network: Network, compute: Compute, profile: PathLike | None = None) -> Device:
    """The machine that a profile came from, or else this one."""
    if profile is not None:
        loaded = Profile.load(profile)
        return Device(lambda: loaded)
    uncut = functools.cache(lambda: to_onnx(network))
    choice = functools.cache(lambda: choose(uncut(), compute.threads, compute.runtime, compute.precision))

    def latency_shares(modules: list[nn.Module]) -> list[float]:
        models = [uncut(), *(to_onnx(replace(network, module=module)) for module in modules)]
        before, *after = time_models(models, [choice()] * len(models), compute.threads)
        return [time / before for time in after]

    return Device(lambda: measure_profile(uncut(), compute), latency_shares)
