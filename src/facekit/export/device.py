"""The hardware that a model is pruned for, timed through its exported file."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.evaluation.latency import time_models
from facekit.evaluation.profile import Profile, measure_profile
from facekit.export.to_onnx import to_onnx
from facekit.network import Network
from facekit.pruning.device import Device
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.runtime.quantisation import Quantised, quantise_on
from facekit.runtime.sessions.base import Choice
from facekit.runtime.tuning import choose

# int8 must take less than this share of the time, and keep this cosine, with as few layers as possible left in floats.
WORTH_INT8, INT8_AIM = 0.85, 0.985
CLEAR_GAIN, SECONDS = 0.7, 0.3


def device_for(
    network: Network,
    compute: Compute,
    profile: PathLike | None = None,
    int8: bool | None = False,
    parent: ModelFile | None = None,
) -> Device:
    """The machine that a profile came from, or else this one. With `int8` None, it is used if it is faster here.

    Times are shares of that of `parent`, the network's own file, in its fastest form.
    """
    if profile is not None:
        loaded = Profile.load(profile)
        return Device(lambda: loaded)
    bench = _Bench(network, compute, parent)
    # The child of an int8 file stays in int8, although that gains nothing more.
    forced = bool(int8 or (parent and parent.card.quantised))
    try_int8 = None if int8 is False else functools.partial(bench.try_int8, forced=forced)
    return Device(lambda: measure_profile(bench.uncut, bench.compute), bench.float_shares, try_int8)


class _Bench:
    def __init__(self, network: Network, compute: Compute, parent: ModelFile | None) -> None:
        self.network, self.compute, self._parent = network, compute.without_int8(), parent

    @functools.cached_property
    def uncut(self) -> ModelFile:
        """In floats."""
        return self._parent if self._parent and not self._parent.card.quantised else to_onnx(self.network)

    def _choice(self, model: ModelFile, precision: str | None = None) -> Choice:
        return choose(model, self.compute.threads, self.compute.runtime, precision or self.compute.precision)

    def _shares(self, models: list[ModelFile], choice: Choice) -> list[float]:
        parent = self._parent or self.uncut
        choices = [self._choice(parent), *[choice] * len(models)]
        before, *after = time_models([parent, *models], choices, self.compute.threads, SECONDS)
        return [time / before for time in after]

    def _files(self, modules: list[nn.Module], finish: Callable[[ModelFile], ModelFile]) -> list[ModelFile]:
        return [finish(to_onnx(replace(self.network, module=module))) for module in modules]

    def float_shares(self, modules: list[nn.Module]) -> list[float]:
        return self._shares(self._files(modules, lambda model: model), self._choice(self.uncut))

    def try_int8(self, images: Tensor, forced: bool) -> Device | None:
        inputs = images.cpu().contiguous().numpy()

        def timed(form: Quantised) -> tuple[float, Quantised, Choice]:
            # As inference will choose, which for a detector also counts the cost of changing the picture's size.
            choice = self._choice(form.model, "int8" if forced else None)
            return self._shares([form.model], choice)[0] if choice.precision == "int8" else math.inf, form, choice

        try:
            share, quantised, choice = best = timed(quantise_on(self.uncut, inputs, INT8_AIM))
        except FacekitError:
            if forced:
                raise
            return None
        if share > CLEAR_GAIN and 0 < len(quantised.light) < len(quantised.rounded):
            # Between normalisations, rounding the input of a light layer can take longer than the layer.
            fewer = timed(quantise_on(self.uncut, inputs, None, quantised.in_floats + quantised.light))
            share, quantised, choice = min(best, fewer, key=lambda trial: trial[0])
        if share > WORTH_INT8 and not forced:
            return None

        def shares(modules: list[nn.Module]) -> list[float]:
            # Only their time matters, so one picture gives the ranges.
            files = self._files(modules, lambda model: quantise_on(model, inputs[:1], None, quantised.in_floats).model)
            # Changing the picture's size costs a smaller detector no less, which may tip inference back to floats.
            return self._shares(files, choice if forced or self.network.card.input_size else self._choice(files[0]))

        return Device(
            lambda: measure_profile(quantised.model, replace(self.compute, precision="int8")),
            shares,
            float_layers=tuple(quantised.in_floats),
            uncut_share=share,
        )
