"""From a trained model to a smaller one: cuts in several steps, each refitted, then recovery."""

import copy
import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from facekit.core.errors import FacekitError, check_at_least
from facekit.pruning.allocation.damage import damage_curves, measured_damage
from facekit.pruning.allocation.widths import CostModel, Widths, round_up, shrinking_widths
from facekit.pruning.budget import Budget, Meter
from facekit.pruning.criteria.base import Criterion, Scores, ranking
from facekit.pruning.cutting import checked_scores, choose_channels, cut_copy, start_afresh
from facekit.pruning.device import Device, Stopwatch
from facekit.pruning.graph.groups import find_groups
from facekit.pruning.graph.layers import LayerSelector, trace_layers
from facekit.pruning.graph.surgery import Kept, cut
from facekit.pruning.graph.trimming import trim_steps, trimmed
from facekit.pruning.masks.base import Masking
from facekit.pruning.probe import Probe
from facekit.pruning.repair.recovery import Recovery
from facekit.pruning.subject import Subject

log = logging.getLogger(__name__)

TIMED_TOGETHER, CLOSE_ENOUGH = 7, 0.02
LOSS_TRIALS, FIRST_TRIAL_SHARE = 6, 0.7


@dataclass(frozen=True)
class Pruner:
    """Makes a smaller copy of a trained model: it cuts channels, refits the layers after them, and recovers.

    Args:
        criterion: Ranks the channels of each layer. None cuts nothing, for a run that only masks.
        budget: How small the result must be. With none, the criterion decides by its own rule.
        layers: Which layers may lose channels.
        recovery: The distillation that follows the cut, five minutes by default.
        masking: A mask on single weights, renewed during recovery.
        steps: In how many cuts a budget is reached. Each scores the channels anew.
        multiple: The widths that stay are multiples of this, since runtimes are slow on others.
        refit: Whether the layers after a cut are solved by least squares to give their old outputs.
        trim: Whether, under a budget, rows of the picture may go too, where that hurts less than channels would.

    Example:
        CutCallback(Pruner(Reconstruction(), Budget(macs=0.5)), backbone="net")
    """

    criterion: Criterion | None = None
    budget: Budget = field(default_factory=Budget)
    layers: LayerSelector = field(default_factory=LayerSelector)
    recovery: Recovery = field(default_factory=Recovery)
    masking: Masking | None = None
    steps: int = 3
    multiple: int = 16
    refit: bool = True
    trim: bool = True

    def __post_init__(self) -> None:
        check_at_least("steps", self.steps, 1)
        check_at_least("multiple", self.multiple, 1)
        if self.criterion is None and self.budget.kind:
            raise FacekitError(
                "zeros make nothing faster: a budget needs a filter method; try pruning=[dynamic_mask,reconstruction]"
            )

    def check(self, model: nn.Module, example: Tensor, device: Device) -> None:
        """Refuse what `prune` would refuse for a model of this shape. It needs no data and no trained weights."""
        if self.masking:
            self.masking.targets(model, example)
        if self.criterion is None:
            return
        run = _Run(self, self.criterion, model, _shape_probe(example), device)
        if self.budget.share is not None:
            run.check_reachable(self.budget.share)
        else:
            run.subject(model)

    def prune(self, model: nn.Module, probe: Probe, device: Device) -> "Pruned":
        """The model itself is left as it was."""
        parent = copy.deepcopy(model).eval().to(memory_format=torch.channels_last)
        if self.criterion is None:
            child = copy.deepcopy(parent)
            self.recovery.run(child, parent, probe, self.masking)
            return Pruned(child, {}, 1.0)
        return _Run(self, self.criterion, parent, probe, device).finish()


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    # For each layer that had to stay whole, the operator in the way.
    obstacles: dict[str, str]
    # Its cost as a share of the parent's, in the budget's unit. For a latency this is an estimate.
    share: float


class _Run:
    def __init__(self, settings: Pruner, criterion: Criterion, parent: nn.Module, probe: Probe, device: Device) -> None:
        self.settings, self.criterion, self.parent, self.probe = settings, criterion, parent, probe
        layers = trace_layers(parent, probe.example)
        targets = criterion.targets(lambda usual: settings.layers.select(layers, usual), layers, device)
        self.targets = frozenset(layer.name for layer in targets)
        self.meter = Meter(settings.budget.kind, layers, device)
        self.stopwatch = device.latency_shares if settings.budget.kind == "latency" else None
        self.obstacles: dict[str, str] = {}

    def finish(self) -> Pruned:
        budget, recovery = self.settings.budget, self.settings.recovery
        if budget.max_loss is not None:
            child = self._smallest_within(budget.max_loss)
        else:
            child = self._by_own_rule() if budget.share is None else self._to_budget(budget.share)
            self._repair(child, self.parent, recovery)
        return Pruned(child, self.obstacles, self._share(child))

    def _repair(self, child: nn.Module, uncut: nn.Module, recovery: Recovery) -> None:
        # Only after the last cut: the others would score random weights.
        if self.criterion.starts_afresh:
            start_afresh(child, uncut, self.probe)
        recovery.run(child, self.parent, self.probe, self.settings.masking)

    def _cut(self, subject: Subject, kept: Kept, last: bool) -> nn.Module:
        afresh = last and self.criterion.starts_afresh
        return cut_copy(self.criterion, subject, kept, self.settings.refit and not afresh)

    def subject(self, model: nn.Module) -> Subject:
        layers = trace_layers(model, self.probe.example)
        groups, self.obstacles = find_groups(model, layers, self.probe)
        subject = Subject(model, self.probe, layers, groups, self.targets)
        if chosen := [group for group in groups if subject.filters(group)]:
            return replace(subject, groups=chosen)
        raise FacekitError(f"none of the target layers can be cut{self._why()}")

    def _why(self) -> str:
        return "".join(f"; {name} is held by {operator}" for name, operator in list(self.obstacles.items())[:3])

    def _by_own_rule(self) -> nn.Module:
        subject = self.subject(self.parent)
        kept = choose_channels(
            self.criterion,
            subject,
            lambda group, scores: round_up(
                self.criterion.own_width(subject, group, scores), group, self.settings.multiple
            ),
        )
        if all(len(kept[group]) == group.width for group in kept) and not self.criterion.weight_masks(subject):
            raise FacekitError(
                f"{type(self.criterion).__name__} removes no channel with these settings, where widths are rounded up "
                f"to cut.multiple={self.settings.multiple}; make it cut harder, or set a budget such as budget.macs=0.7"
            )
        return self._cut(subject, kept, last=True)

    def _to_budget(self, goal: float) -> nn.Module:
        self.check_reachable(goal)
        model, steps = self._trimmed(self.parent, goal), self.settings.steps
        start = self._share(model)
        for step in range(1, steps):
            model = self._cut_to(model, start * (goal / start) ** (step / steps), last=False)
        return self._cut_to(model, goal, last=True)

    def _smallest_within(self, max_loss: float) -> nn.Module:
        """Cut and recover for as long as the accuracy holds, with smaller cuts after each failure."""
        least = self.probe.evaluate(self.parent) - max_loss
        recovery = self.settings.recovery.part(1 / LOSS_TRIALS)
        accepted, factor = self.parent, FIRST_TRIAL_SHARE
        for _ in range(LOSS_TRIALS):
            goal = self._share(accepted) * factor
            trial = self._cut_to(self._trimmed(accepted, goal), goal, last=True)
            if self._share(trial) >= self._share(accepted):
                break
            self._repair(trial, accepted, recovery)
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
        return CostModel(subject.model, subject.layers, subject.groups, *self.meter.prices(subject.layers))

    def check_reachable(self, goal: float) -> None:
        subject, measure = self.subject(self.parent), self.stopwatch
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

    def _cut_to(self, model: nn.Module, goal: float, last: bool) -> nn.Module:
        subject = self.subject(model)
        scores, path, _ = self._path(subject)
        # Time falls more slowly than its estimate, so only the last cut needs the stopwatch.
        if last and self.stopwatch:
            widths = _widest_in_time(subject, path, goal, self.stopwatch)
        else:
            cost = self._cost(subject)
            widths = next((widths for widths in path if cost.total(widths) <= goal), path[-1])
        kept = choose_channels(self.criterion, subject, lambda group, _: widths[group], scores)
        child = self._cut(subject, kept, last)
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
        subject = self.subject(model)
        if not trim_steps(model, subject.layers, self.probe.example):
            return model
        _, path, curves = self._path(subject)
        assert curves is not None
        cost = self._cost(subject)
        shares = [cost.total(widths) for widths in reversed(path)]
        damages = [sum(float(curves[group][widths[group]]) for group in widths) for widths in reversed(path)]
        while True:
            layers = trace_layers(model, self.probe.example)
            steps = trim_steps(model, layers, self.probe.example)
            trials = [trial for step in steps if (trial := trimmed(model, layers, self.probe.example, step))]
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


def _shape_probe(example: Tensor) -> Probe:
    """Enough to find which channels are coupled, which only compares outputs."""

    def no_data(*_: Any) -> NoReturn:
        raise AssertionError("a check has no data")

    def every_value(output: Any, _: Any) -> Tensor:
        return torch.cat([x.flatten() for x in tree_leaves(output) if isinstance(x, Tensor)])

    return Probe([(example, None)], no_data, no_data, no_data, every_value)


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
