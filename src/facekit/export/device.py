"""The hardware that a model is pruned for, timed through its exported file."""

import functools
from dataclasses import replace

from torch import nn

from facekit.core.files import PathLike
from facekit.evaluation.latency import time_models
from facekit.evaluation.profile import Profile, measure_profile
from facekit.export.to_onnx import to_onnx
from facekit.network import Network
from facekit.pruning.device import Device
from facekit.runtime.engine import Compute
from facekit.runtime.tuning import choose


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
