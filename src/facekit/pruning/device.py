from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from facekit.core.errors import FacekitError
from facekit.evaluation.profile import Profile
from facekit.pruning.graph.layers import Layer
from facekit.runtime.onnx_shapes import layer_key

Stopwatch = Callable[[list[nn.Module]], list[float]]


@dataclass(frozen=True)
class Device:
    """The hardware that the pruned model is for, running it in floats or in int8."""

    # The uncut model's time by layer.
    read_profile: Callable[[], Profile]
    # Some models' times as shares of the parent's. None for another machine, of which we have only a profile.
    latency_shares: Stopwatch | None = None
    # Given some of the model's inputs, the same hardware running int8, or None if that is not worth it.
    try_int8: Callable[[Tensor], "Device | None"] | None = None
    # In int8, the layers that stay in floats all the same. None if all do.
    float_layers: tuple[str, ...] | None = None
    # The uncut model's time as a share of the parent's. It is less than 1 in int8.
    uncut_share: float = 1.0

    @cached_property
    def profile(self) -> Profile:
        return self.read_profile()

    def layer_times(self, layers: list[Layer]) -> tuple[dict[str, float], float]:
        """Milliseconds for each of the layers, and for everything else. A layer that was not timed by itself has 0."""
        times = self.profile.layers
        missing = [x.name for x in layers if x.convolution and layer_key(x.name) not in times]
        if missing and not self.latency_shares:
            raise FacekitError(f"the profile of {self.profile.model} has no layer {missing[0]}; profile this model")
        found = {layer.name: times.get(layer_key(layer.name), 0.0) for layer in layers}
        return found, self.profile.other_ms + sum(times.values()) - sum(found.values())
