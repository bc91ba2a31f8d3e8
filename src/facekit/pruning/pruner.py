"""From a trained model to a smaller one: a cut, a refit, then recovery."""

import copy
import logging
import math
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

from facekit.core.errors import FacekitError, check_at_least
from facekit.pruning.budget import Budget
from facekit.pruning.criteria.base import Criterion
from facekit.pruning.cutter import Cutter, Cutting
from facekit.pruning.device import Device
from facekit.pruning.graph.layers import LayerSelector
from facekit.pruning.graph.surgery import take_state
from facekit.pruning.journal import Journal
from facekit.pruning.masks.base import Masking
from facekit.pruning.probe import Probe, shape_probe
from facekit.pruning.repair.recovery import Recovery, Run
from facekit.pruning.team import ALONE, Team

log = logging.getLogger(__name__)

LOSS_TRIALS, FIRST_TRIAL_SHARE = 6, 0.7
# On how many pictures int8 is tried.
INT8_TRIAL = 24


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
        trim: Whether, under a budget, margins of the picture may go too, where that hurts less than channels would.
        blocks: The same for whole residual blocks.
        operators: The same, under a latency budget, for an imported graph's GELU, PReLU and LayerNorm, which give way
            to cheaper operators.

    Example:
        CutCallback(Pruner(Reconstruction(), Budget(macs=0.5)), backbone="net")
    """

    criterion: Criterion | None = None
    budget: Budget = field(default_factory=Budget)
    layers: LayerSelector = field(default_factory=LayerSelector)
    recovery: Recovery = field(default_factory=Recovery)
    masking: Masking | None = None
    steps: int = 1
    multiple: int = 16
    refit: bool = True
    trim: bool = True
    blocks: bool = True
    operators: bool = True

    def __post_init__(self) -> None:
        check_at_least("steps", self.steps, 1)
        check_at_least("multiple", self.multiple, 1)
        if self.criterion is None and self.budget.kind:
            raise FacekitError(
                "zeros make nothing faster: a budget needs a filter method; try pruning=[dynamic_mask,reconstruction]"
            )

    @property
    def _cutting(self) -> Cutting:
        return Cutting(**{setting.name: getattr(self, setting.name) for setting in fields(Cutting)})

    def check(self, model: nn.Module, example: Tensor, device: Device) -> None:
        """Refuse what `prune` would refuse for a model of this shape. It needs no data and no trained weights."""
        if self.masking:
            self.masking.targets(model, example)
        if self.criterion:
            Cutter(self._cutting, self.criterion, model, shape_probe(example), device).check()

    def prune(
        self, model: nn.Module, probe: Probe, device: Device, team: Team = ALONE, journal: Journal | None = None
    ) -> "Pruned":
        """The model itself is left as it was. With a journal, a run that was killed goes on where it stopped."""
        parent = copy.deepcopy(model).eval().to(memory_format=torch.channels_last)
        start = team.from_first(lambda: (journal and journal.read()) or self._cut(parent, probe, device))
        child, outcome = take_state(copy.deepcopy(parent), start["weights"]), start["outcome"]

        def save(progress: dict[str, Any]) -> None:
            if journal and not team.rank:
                journal.write({"outcome": outcome, "weights": _on_cpu(child), "progress": progress})

        if start["progress"] is not None:
            self.recovery.run(child, parent, probe, Run(self.masking, team, start["progress"], save))
        # Rounding may differ from one device to the next.
        return Pruned(take_state(child, team.from_first(lambda: _on_cpu(child))), **outcome)

    def _cut(self, parent: nn.Module, probe: Probe, device: Device) -> dict[str, Any]:
        """All that recovery starts from, as plain data. `progress` is None if there is nothing to recover."""
        if self.criterion is None:
            return {"outcome": {}, "weights": _on_cpu(parent), "progress": {}}
        if self.budget.kind == "latency" and device.try_int8:
            log.info("Timing the model in int8")
            in_int8 = device.try_int8(torch.cat(probe.pieces[:INT8_TRIAL])[:INT8_TRIAL])
            log.info(f"It takes {in_int8.uncut_share:.0%} of the time" if in_int8 else "It gains nothing here")
            device = in_int8 or device
        cutter = Cutter(self._cutting, self.criterion, parent, probe, device)
        if self.budget.max_loss is None:
            child = cutter.by_own_rule() if self.budget.share is None else cutter.to_budget(self.budget.share)
            recovering = child is not parent or self.masking is not None
        else:
            child, recovering = self._smallest_within(self.budget.max_loss, cutter, probe), False
        outcome = {"obstacles": cutter.obstacles, "share": cutter.share(child), "float_layers": device.float_layers}
        return {"outcome": outcome, "weights": _on_cpu(child), "progress": {} if recovering else None}

    def _smallest_within(self, max_loss: float, cutter: Cutter, probe: Probe) -> nn.Module:
        """Cut and recover for as long as the accuracy holds, with smaller cuts after each failure."""
        least = probe.evaluate(cutter.parent) - max_loss
        accepted, factor = cutter.parent, FIRST_TRIAL_SHARE
        for _ in range(LOSS_TRIALS):
            trial = cutter.cut_to(accepted, cutter.share(accepted) * factor)
            if cutter.share(trial) >= cutter.share(accepted):
                break
            self.recovery.part(1 / LOSS_TRIALS).run(trial, cutter.parent, probe, Run(self.masking))
            accuracy = probe.evaluate(trial)
            log.info("It scores %.4f, where %.4f is needed", accuracy, least)
            accepted, factor = (trial, factor) if accuracy >= least else (accepted, math.sqrt(factor))
        if accepted is cutter.parent:
            raise FacekitError(
                f"every cut tried loses more than budget.max_loss={max_loss}; allow more loss or recover.minutes"
            )
        return accepted


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    # For each layer that had to stay whole, the operator in the way.
    obstacles: dict[str, str] = field(default_factory=dict)
    # Its cost as a share of the parent's, in the budget's unit. For a latency this is an estimate.
    share: float = 1.0
    # If the budget counts on int8, the layers that stay in floats all the same.
    float_layers: tuple[str, ...] | None = None


def _on_cpu(model: nn.Module) -> dict[str, Tensor]:
    return {key: value.cpu() for key, value in model.state_dict().items()}
