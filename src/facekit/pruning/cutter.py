"""Cutting a model down to a budget, or by a method's own rule."""

import functools
import logging
from dataclasses import dataclass, replace

from torch import nn

from facekit.core.errors import FacekitError
from facekit.pruning.allocation.damage import damage_curves
from facekit.pruning.allocation.swap_savings import swap_savings
from facekit.pruning.allocation.widths import CostModel, round_up
from facekit.pruning.budget import Budget, Meter
from facekit.pruning.criteria.base import Criterion, Scores, ranking
from facekit.pruning.cutting import checked_scores, choose_channels, cut_copy, start_afresh
from facekit.pruning.device import Device
from facekit.pruning.graph.blocks import removable_blocks
from facekit.pruning.graph.groups import find_groups
from facekit.pruning.graph.layers import LayerSelector, trace_layers
from facekit.pruning.graph.surgery import Kept
from facekit.pruning.graph.trimming import trim_steps
from facekit.pruning.probe import Probe
from facekit.pruning.shapes import Parts, Shapes, shaped
from facekit.pruning.subject import Subject
from facekit.pruning.timing import widest_in_time

log = logging.getLogger(__name__)

# The budgets whose price is shown, as multiples of the one that was asked for.
NEIGHBOURS = (1.4, 1.2, 1.0, 0.8, 0.6)


@dataclass(frozen=True)
class Cutting:
    """The settings of a `Pruner` that bear on its cut."""

    budget: Budget
    layers: LayerSelector
    steps: int
    multiple: int
    refit: bool
    trim: bool
    blocks: bool
    operators: bool


class Cutter:
    def __init__(
        self, settings: Cutting, criterion: Criterion, parent: nn.Module, probe: Probe, device: Device
    ) -> None:
        self.settings, self.criterion, self.parent, self.probe, self.device = settings, criterion, parent, probe, device
        self._uncut = layers = trace_layers(parent, probe.example)
        targets = criterion.targets(lambda usual: settings.layers.select(layers, usual), layers, device)
        self.targets = frozenset(layer.name for layer in targets)
        self.stopwatch = device.latency_shares if settings.budget.kind == "latency" else None
        self.obstacles: dict[str, str] = {}

    @functools.cached_property
    def meter(self) -> Meter:
        return Meter(self.settings.budget.kind, self._uncut, self.device)

    def share(self, model: nn.Module) -> float:
        return self.meter.share(trace_layers(model, self.probe.example))

    def check(self, subject: Subject | None = None) -> None:
        subject, goal = subject or self._subject(self.parent), self.settings.budget.share
        if goal is None:
            return
        narrowest = {group: round_up(1, group, self.settings.multiple) for group in subject.groups}
        if self.stopwatch:
            (least,) = self.stopwatch(models := [shaped(subject, narrowest)])
            in_int8 = self.device.try_int8(self.probe.example) if least > goal and self.device.try_int8 else None
            if in_int8 and in_int8.latency_shares:
                (least,) = in_int8.latency_shares(models)
        else:
            cost = CostModel(subject.model, subject.layers, subject.groups, *self.meter.prices(subject.layers))
            least = cost.total(narrowest)
        if least > goal:
            raise FacekitError(
                f"budget.{self.settings.budget.kind}={goal} is out of reach: with every target at "
                f"{self.settings.multiple} channels, {least:.3f} is left{self._why()}"
            )

    def by_own_rule(self) -> nn.Module:
        subject, criterion, multiple = self._subject(self.parent), self.criterion, self.settings.multiple
        kept = choose_channels(
            criterion,
            subject,
            lambda group, scores: round_up(criterion.own_width(subject, group, scores), group, multiple),
        )
        if all(len(kept[group]) == group.width for group in kept) and not criterion.weight_masks(subject):
            raise FacekitError(
                f"{type(criterion).__name__} removes no channel with these settings, where widths are rounded up "
                f"to cut.multiple={multiple}; make it cut harder, or set a budget such as budget.macs=0.7"
            )
        return self._cut(subject, kept, Parts(), afresh_from=self.parent)

    def to_budget(self, goal: float) -> nn.Module:
        """The parent itself, if int8 alone meets the budget."""
        if self.device.float_layers is not None and self.device.uncut_share <= goal:
            log.info("That meets the budget, so nothing is cut")
            return self.parent
        subject, steps, start = self._subject(self.parent), self.settings.steps, self.share(self.parent)
        if not self.stopwatch:
            self.check(subject)
        for step in range(1, steps):
            subject = self._subject(self._narrow(subject, start * (goal / start) ** (step / steps), None))
        return self._narrow(subject, goal, self.parent)

    def cut_to(self, model: nn.Module, goal: float) -> nn.Module:
        """In one step, and as far as it goes."""
        return self._narrow(self._subject(model), goal, model)

    def _narrow(self, subject: Subject, goal: float, afresh_from: nn.Module | None) -> nn.Module:
        """`afresh_from` is None in all steps but the last."""
        log.info("Scoring channels on %s pictures", sum(len(images) for images, _ in self.probe.batches))
        scores, curves = checked_scores(self.criterion, subject, subject.groups), None
        if self.settings.budget.spread == "error":
            rankings = {group: ranking(scores[group]) for group in subject.groups}
            curves = damage_curves(subject.model, self.probe, subject.moments, rankings)
        shapes = self._shapes(subject, curves)
        if curves and subject.model is self.parent and self.settings.budget.share:
            self._show_trade_off(shapes, self.settings.budget.share)
        # Only the last cut needs the stopwatch.
        timed = afresh_from is not None and self.stopwatch
        shape = widest_in_time(shapes, goal, timed) if timed else shapes.within(goal)
        log.info("Cutting to %.1f%% of the %s%s", 100 * shape.share, self.meter.unit, ", by estimate" * bool(timed))
        kept = choose_channels(self.criterion, subject, lambda group, _: shape.widths[group], scores)
        return self._cut(subject, kept, shape.parts, afresh_from)

    def _shapes(self, subject: Subject, curves: Scores | None) -> Shapes:
        settings, model = self.settings, subject.model
        free = curves is not None and settings.layers == LayerSelector()
        blocks = removable_blocks(model, subject.layers, self.probe) if free and settings.blocks else []
        trimming = free and settings.trim and settings.budget.kind != "params"
        trims = trim_steps(model, subject.layers, self.probe.example) if trimming else []
        timing = self.stopwatch if free and settings.operators else None
        swaps = swap_savings(model, subject.layers, self.probe.example, timing) if timing else {}
        return Shapes(subject, self.meter, curves, settings.multiple, blocks, trims, swaps)

    def _show_trade_off(self, shapes: Shapes, goal: float) -> None:
        nearby = {round(shape.share, 2): shape for shape in (shapes.within(goal * x) for x in NEIGHBOURS)}
        log.info("Estimated squared error of the output, before recovery lowers it:")
        for share, shape in nearby.items():
            log.info("  %3.0f%% of the %s: %.3f", 100 * share, self.meter.unit, shape.damage)

    def _cut(self, subject: Subject, kept: Kept, parts: Parts, afresh_from: nn.Module | None) -> nn.Module:
        # Only after the last cut: the others would score random weights.
        if afresh_from is None or not self.criterion.starts_afresh:
            return cut_copy(self.criterion, subject, kept, self.settings.refit, parts)
        child = cut_copy(self.criterion, subject, kept, False, parts)
        start_afresh(child, afresh_from, self.probe)
        return child

    def _subject(self, model: nn.Module) -> Subject:
        layers = trace_layers(model, self.probe.example)
        groups, self.obstacles = find_groups(model, layers, self.probe)
        subject = Subject(model, self.probe, layers, groups, self.targets)
        if chosen := [group for group in groups if subject.filters(group)]:
            return replace(subject, groups=chosen)
        raise FacekitError(f"none of the target layers can be cut{self._why()}")

    def _why(self) -> str:
        return "".join(f"; {name} is held by {operator}" for name, operator in list(self.obstacles.items())[:3])
