from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from facekit.core.errors import FacekitError
from facekit.evaluation.profile import Profile
from facekit.pruning.graph.layers import Layer
from facekit.runtime.onnx_shapes import layer_key

Stopwatch = Callable[[list[nn.Module]], list[float]]


@dataclass(frozen=True)
class Device:
    """The hardware that the pruned model is for."""

    # The uncut model's time by layer.
    read_profile: Callable[[], Profile]
    # Some models' times as shares of the uncut one's. None for another machine, of which we have only a profile.
    latency_shares: Stopwatch | None = None

    @cached_property
    def profile(self) -> Profile:
        return self.read_profile()

    def layer_times(self, layers: list[Layer]) -> tuple[dict[str, float], float]:
        """Milliseconds for each of the layers, and for everything else."""
        times = self.profile.layers
        if missing := [x.name for x in layers if x.convolution and layer_key(x.name) not in times]:
            raise FacekitError(f"the profile of {self.profile.model} has no layer {missing[0]}; profile this model")
        found = {layer.name: times.get(layer_key(layer.name), 0.0) for layer in layers}
        return found, self.profile.other_ms + sum(times.values()) - sum(found.values())
