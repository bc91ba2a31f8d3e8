import copy
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from facekit.core.errors import FacekitError, check_at_least, check_choice, check_share
from facekit.pruning.criteria.base import Criterion, Scores, best, filter_scores, width_at
from facekit.pruning.device import Device
from facekit.pruning.graph.layers import Layer
from facekit.pruning.graph.surgery import ChannelGroup, silence
from facekit.pruning.subject import Subject

log = logging.getLogger(__name__)


def slow_layers(milliseconds: Mapping[str, float], share: float, other_ms: float = 0) -> list[str]:
    total = sum(milliseconds.values()) + other_ms
    return [name for name, time in milliseconds.items() if time > share * total]


def search_rate(loss_at: Callable[[float], float], initial_rate: float, step: float, max_loss: float) -> float:
    """The last rate whose loss stayed below `max_loss`, or 0."""
    tolerated = 0.0
    for rate in (round(initial_rate + count * step, 9) for count in itertools.count()):
        if rate > 1 or loss_at(rate) >= max_loss:
            break
        tolerated = rate
    return tolerated


@dataclass
class LatencySensitivity(Criterion):
    """Prunes the layers that are slow on the device, each as far as experiments show that it can bear."""

    share: float = 0.01
    initial_rate: float = 0.1
    step: float = 0.1
    max_loss: float = 0.005
    # `sum` is the absolute value of the sum of a filter's weights.
    norm: str = "sum"

    def __post_init__(self) -> None:
        for name in ("share", "initial_rate", "step", "max_loss"):
            check_share(name, getattr(self, name))
        check_choice("norm", self.norm, ("sum", "l1"))
        check_at_least("step", self.step, 0.001)

    def targets(self, select: Callable[[list[Layer]], list[Layer]], layers: list[Layer], device: Device) -> list[Layer]:
        milliseconds, other_ms = device.layer_times(layers)
        slow = slow_layers(milliseconds, self.share, other_ms)
        if targets := [layer for layer in select([x for x in layers if x.convolution]) if layer.name in slow]:
            return targets
        raise FacekitError(f"no selected convolution takes more than {self.share:.1%} of the time; lower `share`")

    def scores(self, subject: Subject, groups: list[ChannelGroup]) -> Scores:
        def score(filters: Tensor) -> Tensor:
            return filters.sum(1).abs() if self.norm == "sum" else filters.abs().sum(1)

        return {group: filter_scores(subject, group, score) for group in groups}

    def own_width(self, subject: Subject, group: ChannelGroup, scores: Tensor) -> int:
        def loss_at(rate: float) -> float:
            trial = copy.deepcopy(subject.model)
            silence(trial, {group: best(scores, width_at(rate, group.width))})
            return subject.accuracy - subject.probe.evaluate(trial)

        rate = search_rate(loss_at, self.initial_rate, self.step, self.max_loss)
        log.info("%s bears a rate of %g", group.name, rate)
        return width_at(rate, group.width)
