"""The shape that meets a budget with the least damage: the widths, and which blocks, margins and operators go."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from facekit.core.parallel import progress
from facekit.models.window import Margins
from facekit.pruning.allocation.damage import damage_meter
from facekit.pruning.allocation.widths import CostModel, Widths, shrinking_widths
from facekit.pruning.budget import Meter
from facekit.pruning.criteria.base import Scores
from facekit.pruning.graph.blocks import Block, without_block
from facekit.pruning.graph.layers import Layer, trace_layers
from facekit.pruning.graph.surgery import cut, sharing_weights
from facekit.pruning.graph.swaps import Swap, swapped
from facekit.pruning.graph.trimming import trimmed
from facekit.pruning.subject import Subject

# Each block and margin is tried on as many pictures as these many MACs allow, within these limits.
TRIAL_MACS, TRIAL_PICTURES = 1.4e10, (16, 128)
# Recovery leaves about 0.4 of the damage that is measured for a margin, and 0.67 of what is predicted for channels.
LEFT_AFTER_REPAIR = 0.6


@dataclass(frozen=True)
class Parts:
    """What goes whole."""

    blocks: tuple[Block, ...] = ()
    margins: Margins = Margins()  # noqa: RUF009 (A tuple.)
    swaps: frozenset[Swap] = frozenset()

    def plus(self, other: "Parts") -> "Parts":
        return Parts(self.blocks + other.blocks, self.margins.plus(other.margins), self.swaps | other.swaps)


@dataclass(frozen=True, eq=False)
class Shape:
    widths: Widths
    parts: Parts
    # Both are estimates: the cost as the meter counts it, and the squared error of the output before recovery.
    share: float
    damage: float


def shaped(subject: Subject, widths: Widths) -> nn.Module:
    """A model that is only fit for timing."""
    model = sharing_weights(subject.model)
    cut(model, {group: torch.arange(width) for group, width in widths.items()})
    return model


class Shapes:
    """`curves` give each group's damage at every width. With none, all groups shrink alike.

    `swaps` give the cost that each saves for one value.
    """

    def __init__(
        self,
        subject: Subject,
        meter: Meter,
        curves: Scores | None,
        multiple: int,
        blocks: Sequence[Block] = (),
        trims: Sequence[Margins] = (),
        swaps: Mapping[Swap, float] | None = None,
    ) -> None:
        self.subject, self.meter, self.curves, self.multiple = subject, meter, curves, multiple
        self._swaps = swaps or {}
        self._choices = [*(Parts((block,)) for block in blocks), *(Parts(margins=step) for step in trims)]
        self._choices += [Parts(swaps=frozenset([swap])) for swap in self._swaps]
        self._example = replace(subject.probe, batches=[(subject.probe.example, None)])
        self._layers = functools.cache(self._trace)
        self._path = functools.cache(self._widths)
        self._damage = functools.cache(self._measure)

    def within(self, goal: float) -> Shape:
        """The smallest there is, if none meets the goal."""
        best, waiting = self._narrowed(Parts(), 0, goal), list(self._offers)
        if best.share >= self.meter.share(self.subject.layers) - 1e-9:
            return best
        spent = 0.0
        while waiting:
            waiting.sort()
            _, damage, index, before = waiting.pop(0)
            step = self._choices[index]
            if damage + spent >= best.damage and best.share <= goal:
                continue
            trial = self._narrowed(best.parts.plus(step), spent + damage, goal)
            if (max(trial.share, goal), trial.damage) < (max(best.share, goal), best.damage):
                best, spent = trial, spent + damage
                # A side of the picture can lose another step.
                waiting += self._offer(index, before.plus(step)) if any(step.margins) else []
        return best

    def model(self, shape: Shape) -> nn.Module:
        """One that is only fit for timing."""
        model = shaped(self.subject, shape.widths)
        return self._without(shape.parts, model) or model

    @functools.cached_property
    def _offers(self) -> list[tuple[float, float, int, Parts]]:
        indices = progress(range(len(self._choices)), "Trying whole parts", len(self._choices))
        return [offer for index in indices for offer in self._offer(index, Parts())]

    def _offer(self, index: int, before: Parts) -> list[tuple[float, float, int, Parts]]:
        """One more step after `before`, led by its damage for each unit saved. Nothing if it cannot be taken."""
        after = before.plus(self._choices[index])
        if not self._layers(after):
            return []
        uncut = {group: group.width for group in self.subject.groups}
        saving = self._cost(before).total(uncut) - self._cost(after).total(uncut)
        damage = max(self._damage(after) - self._damage(before), 0)
        return [(damage / saving, damage, index, before)] if saving > 0 else []

    def _narrowed(self, parts: Parts, damage: float, goal: float) -> Shape:
        if not self._layers(parts):
            return Shape({}, parts, float("inf"), float("inf"))
        path = self._path(parts)
        widths, share = next((step for step in path if step[1] <= goal), path[-1])
        damage += sum(float(curve[widths[group]]) for group, curve in (self.curves or {}).items())
        return Shape(widths, parts, share, damage)

    def _without(self, parts: Parts, model: nn.Module, exactly: bool = False) -> nn.Module | None:
        for block in parts.blocks:
            model = without_block(model, block, self.subject.probe if exactly else self._example)
        example = self._example.example
        left = trimmed(model, trace_layers(model, example), example, parts.margins) if any(parts.margins) else model
        return left and swapped(
            left, parts.swaps, self.subject.probe.pieces[: 1 + self._trial_pieces // 4] if exactly else [example]
        )

    def _trace(self, parts: Parts) -> list[Layer]:
        gone = {name for block in parts.blocks for name in block.layers}
        if gone or parts.swaps:
            return [layer for layer in self._layers(Parts(margins=parts.margins)) if layer.name not in gone]
        model = self._without(parts, self.subject.model)
        return trace_layers(model, self._example.example) if model else []

    def _cost(self, parts: Parts) -> CostModel:
        layers = self._layers(parts)
        (whole, written, fixed), values = self.meter.prices(layers), {x.name: x.activations for x in layers}
        for swap in parts.swaps:
            if swap.after in values:
                written[swap.after] -= self._swaps[swap] * values[swap.after]
        return CostModel(self.subject.model, layers, self.subject.groups, whole, written, fixed)

    def _widths(self, parts: Parts) -> list[tuple[Widths, float]]:
        cost = self._cost(parts)
        return [(widths, cost.total(widths)) for widths in shrinking_widths(cost, self.curves, self.multiple)]

    def _measure(self, parts: Parts) -> float:
        if parts == Parts():
            return 0.0
        model = self._without(parts, self.subject.model, exactly=True)
        assert model is not None
        return LEFT_AFTER_REPAIR * self._damage_of(model)

    @functools.cached_property
    def _trial_pieces(self) -> int:
        least, most = TRIAL_PICTURES
        count = min(max(TRIAL_MACS // sum(layer.macs for layer in self.subject.layers), least), most)
        return max(1, int(count) // len(self.subject.probe.pieces[0]))

    @functools.cached_property
    def _damage_of(self) -> Callable[[nn.Module], float]:
        probe = self.subject.probe
        return damage_meter(self.subject.model, probe, probe.pieces[-self._trial_pieces :], rough=True)
