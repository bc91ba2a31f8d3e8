"""Distillation: a cut model learns to give its parent's outputs again. It needs no labels."""

import copy
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from facekit.core.errors import FacekitError, check_at_least
from facekit.models.fast_cpu import FastCpuBackward, fast_floats
from facekit.models.soap import Soap
from facekit.pruning.allocation.damage import damage_meter
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.masks.base import Masking
from facekit.pruning.probe import PIECE, Probe, evaluating, layer_inputs, pieces, watching
from facekit.pruning.repair.folding import fold_norms, restore, skipping
from facekit.pruning.repair.hints import Hints
from facekit.pruning.team import ALONE, Team

log = logging.getLogger(__name__)

WARM_UP_STEPS = 15
# Recovery has no epochs of its own, so a mask is renewed this many times.
MASK_ROUNDS = 10
# How often progress is logged, and at most how often it is saved.
REPORT_SECONDS = 30
CHECK_BATCHES = 2
# A light model takes more pictures at once, until its largest map has this many values.
PIECE_VALUES = 3_000_000
# The first layers hold this share of the weights, yet a third of the backward pass, so they learn in one step of four.
EARLY_SHARE, EARLY_ONE_IN = 0.01, 4


@dataclass(frozen=True)
class Run:
    """What one recovery has beside its settings."""

    masking: Masking | None = None
    team: Team = ALONE
    # What `save` was last given, to go on from there.
    progress: dict[str, Any] = field(default_factory=dict)
    save: Callable[[dict[str, Any]], None] = lambda _: None


@dataclass(frozen=True)
class Recovery:
    """How long, and how, a pruned model trains to give its parent's outputs again.

    Example:
        Pruner(Reconstruction(), Budget(macs=0.5), recovery=Recovery(minutes=20))
    """

    # 0 turns recovery off.
    minutes: float = 5.0
    # If set, this many batches in place of a time, which makes a run repeatable.
    steps: int | None = None
    # The size of a step, as a share of each layer's root-mean-square weight.
    lr: float = 0.005
    # The weight of inner features beside the output. It fades as recovery goes on.
    features: float = 4.0

    def __post_init__(self) -> None:
        check_at_least("recover.minutes", self.minutes, 0.0)
        check_at_least("recover.steps", self.steps or 0, 0)
        check_at_least("recover.lr", self.lr, 0.0)
        check_at_least("recover.features", self.features, 0.0)

    def part(self, share: float) -> "Recovery":
        return replace(self, minutes=self.minutes * share, steps=self.steps and round(self.steps * share))

    def run(self, child: nn.Module, parent: nn.Module, probe: Probe, run: Run | None = None) -> None:
        """Train the child in place. Normalisation statistics stay frozen, as refitting left them."""
        run = run or Run()
        child.to(memory_format=torch.channels_last)
        targets = run.masking.targets(child, probe.example) if run.masking else []

        def mask(model: nn.Module) -> nn.Module:
            if run.masking:
                run.masking.apply(model, targets)
            return model

        if not (self.minutes if self.steps is None else self.steps):
            mask(child)
            return
        if not run.progress:
            run.save({})
        # Each process, and each resumed run, draws other pictures.
        torch.manual_seed(int(torch.randint(2**40, ())) + run.team.rank + run.team.size * run.progress.get("step", 0))
        check = [x for images in itertools.islice(probe.stream(), CHECK_BATCHES) for x in pieces(images)]
        untrained, teacher = mask(copy.deepcopy(child)), copy.deepcopy(parent)
        # A mask goes by the sizes of the weights, which folding would change.
        idle = [] if run.masking else fold_norms(child, probe.example)
        rounds = 1
        with (
            skipping(child, idle),
            skipping(teacher, fold_norms(teacher, probe.example)),
            evaluating(child, gradients=True),
            evaluating(teacher),
            torch.enable_grad(),
        ):
            for done in self._train(child, teacher, probe, run):
                if done * MASK_ROUNDS >= rounds:
                    mask(child)
                    rounds = 1 + int(done * MASK_ROUNDS)
        damage = damage_meter(parent, probe, check)
        # A resumed run no longer has the weights that it began with.
        if not damage(mask(child)) < damage(untrained) and not run.progress:
            log.warning("Recovery did not help, so its changes are dropped")
            restore(child, untrained.state_dict())

    def _train(self, child: nn.Module, parent: nn.Module, probe: Probe, run: Run) -> Iterator[float]:
        """Yields the share that is done after each step."""
        optimizer = Soap(child.named_parameters())
        if run.progress:
            optimizer.load_state_dict(run.progress["optimizer"])
        hints = Hints(child, parent, probe) if self.features else None
        early = _early_weights(child, probe.example)
        piece = max(PIECE, PIECE_VALUES // max(layer.activations for layer in trace_layers(parent, probe.example)))
        done, recent = run.progress.get("done", 0.0), run.progress.get("error", 0.0)
        log.info("Recovering for %s", f"{self.steps} steps" if self.steps else f"{self.minutes:g} minutes")
        reported = time.monotonic()
        start = reported - done * 60 * self.minutes
        for step, images in enumerate(probe.stream(), run.progress.get("step", 0) + 1):
            for weight in early:
                weight.requires_grad_(step % EARLY_ONE_IN == 0)
            error = sum(
                self._backward(x, child, parent, probe, hints, done, len(x) / len(images))
                for x in pieces(images, piece)
            )
            # With the gradients, so that all processes agree on the error and the time.
            shared = probe.example.new_tensor([error, time.monotonic() - start])
            run.team.average([shared, *(x.grad for x in child.parameters() if x.grad is not None)])
            error, seconds = shared.tolist()
            if not math.isfinite(error):
                raise FacekitError(f"recovery diverged at step {step}; lower recover.lr")
            optimizer.param_groups[0]["lr"] = self.lr * min(step / WARM_UP_STEPS, 1) * (1 - done)
            optimizer.step()
            child.zero_grad()
            recent += (error - recent) / min(step, 50)
            if (done := step / self.steps if self.steps else seconds / (60 * self.minutes)) >= 1:
                break
            yield done
            if time.monotonic() - reported >= REPORT_SECONDS:
                reported = time.monotonic()
                log.info("  %.0f%% done, at a squared error of %.3f", 100 * done, recent)
                run.save({"step": step, "done": done, "error": recent, "optimizer": optimizer.state_dict()})
        log.info("Recovered for %s steps, to a squared error of %.3f", step, recent)

    def _backward(
        self,
        images: Tensor,
        child: nn.Module,
        parent: nn.Module,
        probe: Probe,
        hints: Hints | None,
        done: float,
        share: float,
    ) -> float:
        """Add the gradients for this share of a batch. Returns its part of the error."""
        inner = hints.names if hints else set()
        with fast_floats(images.device):
            with torch.no_grad(), layer_inputs(parent, inner) as wanted_inside:
                wanted = parent(images)
            with FastCpuBackward(), layer_inputs(child, inner) as found_inside:
                found = child(images)
            hint = hints.loss(found_inside, wanted_inside) if hints else 0.0
        error = share * probe.miss(found, wanted).square().sum(1).mean()
        (error + share * self.features * (1 - done) * hint).backward()
        return error.item()


def _early_weights(model: nn.Module, example: Tensor) -> list[nn.Parameter]:
    """Those of the modules that run first, up to a share of all the weights."""
    names = [name for name, module in model.named_modules() if next(module.parameters(recurse=False), None) is not None]
    order: dict[nn.Parameter, None] = {}

    def see(name: str, *_: Tensor) -> None:
        order.update(dict.fromkeys(model.get_submodule(name).parameters(recurse=False)))

    with torch.no_grad(), watching(model, names, see):
        model(example)
    sizes = torch.tensor([weight.numel() for weight in order])
    # A layer on a flattened map may hold more than all the others together.
    return list(order)[: int((sizes.cumsum(0) <= EARLY_SHARE * (sizes.sum() - sizes.max())).sum())]
