"""From a trained model to a smaller one: cuts in several steps, each refitted, then recovery."""

import copy
import logging
import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn

from facekit.core.errors import FacekitError, check_at_least
from facekit.pruning.allocation.damage import damage_curves, measured_damage
from facekit.pruning.allocation.widths import CostModel, Widths, round_up, shrinking_widths
from facekit.pruning.budget import Budget, Meter
from facekit.pruning.criteria.base import Criterion, Scores, ranking
from facekit.pruning.cutting import checked_scores, choose_channels, cut_copy
from facekit.pruning.device import Device, Stopwatch
from facekit.pruning.graph.groups import find_groups
from facekit.pruning.graph.layers import LayerSelector, trace_layers
from facekit.pruning.graph.surgery import cut
from facekit.pruning.graph.trimming import without_row
from facekit.pruning.masks.base import Masking
from facekit.pruning.probe import Probe
from facekit.pruning.repair.recovery import Recovery
from facekit.pruning.subject import Subject

log = logging.getLogger(__name__)

TIMED_TOGETHER, CLOSE_ENOUGH = 7, 0.02
LOSS_TRIALS, FIRST_TRIAL_SHARE = 6, 0.7


@dataclass(frozen=True)
class Pruner:
    criterion: Criterion | None = None
    budget: Budget = field(default_factory=Budget)
    layers: LayerSelector = field(default_factory=LayerSelector)
    recovery: Recovery = field(default_factory=Recovery)
    masking: Masking | None = None
    # How many cuts reach a budget.
    steps: int = 3
    # Kept widths are multiples of this.
    multiple: int = 16
    refit: bool = True
    # Under a budget, rows of the picture may go too, where that hurts less than channels would.
    trim: bool = True

    def __post_init__(self) -> None:
        check_at_least("steps", self.steps, 1)
        check_at_least("multiple", self.multiple, 1)
        if self.criterion is None and self.budget.kind:
            raise FacekitError(
                "zeros make nothing faster: a budget needs a filter method; try pruning=[dynamic_mask,reconstruction]"
            )

    def prune(self, model: nn.Module, probe: Probe, device: Device) -> "Pruned":
        """The model itself is left as it was."""
        parent = copy.deepcopy(model).eval().to(memory_format=torch.channels_last)
        if self.criterion is None:
            child = copy.deepcopy(parent)
            self.recovery.run(child, parent, probe, self.masking)
            return Pruned(child, {})
        return _Run(self, self.criterion, parent, probe, device).finish()


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    # For each layer that had to stay whole, the operator in the way.
    obstacles: dict[str, str]


class _Run:
    def __init__(self, settings: Pruner, criterion: Criterion, parent: nn.Module, probe: Probe, device: Device) -> None:
        self.settings, self.criterion, self.parent, self.probe, self.device = (
            settings,
            criterion,
            parent,
            probe,
            device,
        )
        layers = trace_layers(parent, probe.example)
        targets = criterion.targets(lambda usual: settings.layers.select(layers, usual), layers, device)
        self.targets = frozenset(layer.name for layer in targets)
        self.meter = Meter(settings.budget.kind, layers, device)
        self.obstacles: dict[str, str] = {}

    def finish(self) -> Pruned:
        budget, recovery = self.settings.budget, self.settings.recovery
        if budget.max_loss is not None:
            return Pruned(self._smallest_within(budget.max_loss), self.obstacles)
        child = self._to_budget(getattr(budget, budget.kind)) if budget.kind else self._by_own_rule()
        recovery.run(child, self.parent, self.probe, self.settings.masking)
        return Pruned(child, self.obstacles)

    def _subject(self, model: nn.Module) -> Subject:
        layers = trace_layers(model, self.probe.example)
        groups, self.obstacles = find_groups(model, layers, self.probe)
        subject = Subject(model, self.probe, layers, groups, self.targets)
        if chosen := [group for group in groups if subject.filters(group)]:
            return replace(subject, groups=chosen)
        raise FacekitError(f"none of the target layers can be cut{self._why()}")

    def _why(self) -> str:
        return "".join(f"; {name} is held by {operator}" for name, operator in list(self.obstacles.items())[:3])

    def _by_own_rule(self) -> nn.Module:
        subject = self._subject(self.parent)
        kept = choose_channels(
            self.criterion,
            subject,
            lambda group, scores: round_up(
                self.criterion.own_width(subject, group, scores), group, self.settings.multiple
            ),
        )
        return cut_copy(self.criterion, subject, kept, self.settings.refit)

    def _to_budget(self, goal: float) -> nn.Module:
        model, steps = self.parent, self.settings.steps
        measure = self.device.latency_shares if self.settings.budget.kind == "latency" else None
        self._check_reachable(goal, measure)
        model = self._trimmed(model, goal)
        start = self._share(model)
        for step in range(1, steps + 1):
            # Time falls more slowly than its estimate, so only the last cut needs the stopwatch.
            last = step == steps
            model = self._cut_to(
                model, goal if last else start * (goal / start) ** (step / steps), measure if last else None
            )
        return model

    def _smallest_within(self, max_loss: float) -> nn.Module:
        """Cut and recover for as long as the accuracy holds, with smaller cuts after each failure."""
        least = self.probe.evaluate(self.parent) - max_loss
        recovery = self.settings.recovery.part(1 / LOSS_TRIALS)
        accepted, factor = self.parent, FIRST_TRIAL_SHARE
        for _ in range(LOSS_TRIALS):
            goal = self._share(accepted) * factor
            trial = self._cut_to(self._trimmed(accepted, goal), goal, None)
            if self._share(trial) >= self._share(accepted):
                break
            recovery.run(trial, self.parent, self.probe, self.settings.masking)
            accuracy = self.probe.evaluate(trial)
            log.info("It scores %.4f, where %.4f is needed", accuracy, least)
            accepted, factor = (trial, factor) if accuracy >= least else (accepted, math.sqrt(factor))
        if accepted is self.parent:
            raise FacekitError(
                f"every cut tried loses more than budget.max_loss={max_loss}; allow more loss or recover.minutes"
            )
        return accepted

    def _share(self, model: nn.Module) -> float:
        return self.meter.share(trace_layers(model, self.probe.example))

    def _cost(self, subject: Subject) -> CostModel:
        return CostModel(subject, *self.meter.prices(subject.layers))

    def _check_reachable(self, goal: float, measure: Stopwatch | None) -> None:
        subject = self._subject(self.parent)
        narrowest = {group: round_up(1, group, self.settings.multiple) for group in subject.groups}
        least = measure([_shaped(subject, narrowest)])[0] if measure else self._cost(subject).total(narrowest)
        if least > goal:
            raise FacekitError(
                f"budget.{self.settings.budget.kind}={goal} is out of reach: with every target at "
                f"{self.settings.multiple} channels, {least:.3f} is left{self._why()}"
            )

    def _path(self, subject: Subject) -> tuple[Scores, list[Widths], Scores | None]:
        scores, curves = checked_scores(self.criterion, subject, subject.groups), None
        if self.settings.budget.spread == "error":
            rankings = {group: ranking(scores[group]) for group in subject.groups}
            curves = damage_curves(subject.model, self.probe, subject.moments, rankings)
        return scores, list(shrinking_widths(self._cost(subject), curves, self.settings.multiple)), curves

    def _cut_to(self, model: nn.Module, goal: float, measure: Stopwatch | None) -> nn.Module:
        subject = self._subject(model)
        scores, path, _ = self._path(subject)
        if measure:
            widths = _widest_in_time(subject, path, goal, measure)
        else:
            cost = self._cost(subject)
            widths = next((widths for widths in path if cost.total(widths) <= goal), path[-1])
        kept = choose_channels(self.criterion, subject, lambda group, _: widths[group], scores)
        child = cut_copy(self.criterion, subject, kept, self.settings.refit)
        log.info("Cut to %.1f%% of the %s", 100 * self._share(child), self.meter.unit)
        return child

    def _trimmed(self, model: nn.Module, goal: float) -> nn.Module:
        """Remove rows for as long as one does less damage, for what it saves, than the last channels would."""
        settings = self.settings
        if (
            not settings.trim
            or settings.budget.kind == "params"
            or settings.budget.spread != "error"
            or settings.layers != LayerSelector()
        ):
            return model
        subject = self._subject(model)
        if without_row(model, subject.layers, self.probe, top=True) is None:
            return model
        _, path, curves = self._path(subject)
        assert curves is not None
        cost = self._cost(subject)
        shares = [cost.total(widths) for widths in reversed(path)]
        damages = [sum(float(curves[group][widths[group]]) for group in widths) for widths in reversed(path)]
        while True:
            layers = trace_layers(model, self.probe.example)
            trials = [trial for top in (True, False) if (trial := without_row(model, layers, self.probe, top))]
            if not trials:
                return model
            damage, trial = min(((measured_damage(x, model, self.probe), x) for x in trials), key=lambda pair: pair[0])
            # What the channels must still give, with the row and without it.
            needed = [shares[-1] * goal / self._share(x) for x in (model, trial)]
            with_row, without = np.interp(needed, shares, damages)
            if needed[1] > shares[-1] or damage >= with_row - without:
                return model
            model = trial
            log.info("Trimmed the picture, to %.1f%% of the %s", 100 * self._share(model), self.meter.unit)


def _widest_in_time(subject: Subject, path: list[Widths], goal: float, measure: Stopwatch) -> Widths:
    """Narrow the path down by timing a few of its models together: one noisy reading would derail a bisection."""
    while True:
        marks = sorted(set(np.linspace(0, len(path) - 1, TIMED_TOGETHER).round().astype(int).tolist()))
        shares = measure([_shaped(subject, path[mark]) for mark in marks])
        first = next((index for index, share in enumerate(shares) if share <= goal), len(marks) - 1)
        if first == 0 or len(marks) == len(path) or goal * (1 - CLOSE_ENOUGH) <= shares[first] <= goal:
            return path[marks[first]]
        path = path[marks[first - 1] : marks[first] + 1]


def _shaped(subject: Subject, widths: Widths) -> nn.Module:
    """A model that is only fit for timing."""
    model = copy.deepcopy(subject.model)
    cut(model, {group: torch.arange(width) for group, width in widths.items()})
    return model
