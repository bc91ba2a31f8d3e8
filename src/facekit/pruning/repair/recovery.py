"""Distillation: a cut model learns to give its parent's outputs again. It needs no labels."""

import copy
import itertools
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn
from tqdm import tqdm

from facekit.core.errors import FacekitError, check_at_least
from facekit.models.fast_cpu import FastCpuBackward, has_fast_bfloat16
from facekit.models.soap import Soap
from facekit.pruning.allocation.damage import measured_damage
from facekit.pruning.masks.base import Masking
from facekit.pruning.probe import Probe, evaluating, layer_inputs
from facekit.pruning.repair.hints import Hints

log = logging.getLogger(__name__)

WARM_UP_STEPS = 25
# Recovery has no epochs of its own, so a mask is renewed this many times.
MASK_ROUNDS = 10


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
    lr: float = 0.01
    # The weight of inner features beside the output. It fades as recovery goes on.
    features: float = 1.0

    def __post_init__(self) -> None:
        check_at_least("recover.minutes", self.minutes, 0.0)
        check_at_least("recover.steps", self.steps or 0, 0)
        check_at_least("recover.lr", self.lr, 0.0)
        check_at_least("recover.features", self.features, 0.0)

    def part(self, share: float) -> "Recovery":
        return replace(self, minutes=self.minutes * share, steps=self.steps and round(self.steps * share))

    def run(self, child: nn.Module, parent: nn.Module, probe: Probe, masking: Masking | None = None) -> None:
        """Train the child in place. Normalisation statistics stay frozen, as refitting left them."""
        child.to(memory_format=torch.channels_last)
        targets = masking.targets(child, probe.example) if masking else []

        def mask(model: nn.Module) -> nn.Module:
            if masking:
                masking.apply(model, targets)
            return model

        if not (self.minutes if self.steps is None else self.steps):
            mask(child)
            return
        check = replace(probe, batches=[(images, None) for images in itertools.islice(probe.stream(), 2)])
        untrained, rounds = mask(copy.deepcopy(child)), 1
        with evaluating(child, gradients=True), evaluating(parent), torch.enable_grad():
            for done in self._train(child, parent, probe):
                if done * MASK_ROUNDS >= rounds:
                    mask(child)
                    rounds += 1
        if not measured_damage(mask(child), parent, check) < measured_damage(untrained, parent, check):
            log.warning("Recovery did not help, so its changes are dropped")
            child.load_state_dict(untrained.state_dict())

    def _train(self, child: nn.Module, parent: nn.Module, probe: Probe) -> Iterator[float]:
        """Yields the share that is done after each step."""
        optimizer = Soap(child.named_parameters())
        hints = Hints(child, parent, probe) if self.features else None
        inner = hints.names if hints else set()
        device = probe.example.device
        start, done, recent = time.monotonic(), 0.0, 0.0
        with tqdm(
            desc="Recovering",
            total=100,
            disable=None,
            leave=False,
            bar_format="{l_bar}{bar}| {remaining}{postfix}",
        ) as bar:
            for step, images in enumerate(probe.stream(), 1):
                with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
                    with torch.no_grad(), layer_inputs(parent, inner) as wanted_inside:
                        wanted = parent(images)
                    with FastCpuBackward(), layer_inputs(child, inner) as found_inside:
                        found = child(images)
                    hint = hints.loss(found_inside, wanted_inside) if hints else 0.0
                loss = probe.miss(found, wanted).square().sum(1).mean()
                if not math.isfinite(loss.item()):
                    raise FacekitError(f"recovery diverged at step {step}; lower recover.lr")
                (loss + self.features * (1 - done) * hint).backward()
                optimizer.param_groups[0]["lr"] = self.lr * min(step / WARM_UP_STEPS, 1) * (1 - done)
                optimizer.step()
                child.zero_grad()
                recent += (loss.item() - recent) / min(step, 50)
                done = step / self.steps if self.steps else (time.monotonic() - start) / (60 * self.minutes)
                bar.set_postfix_str(f"error {recent:.3f}", refresh=False)
                bar.update(min(100, int(100 * done)) - bar.n)
                if done >= 1:
                    break
                yield done
        log.info("Recovered for %s steps, to a squared error of %.3f", step, recent)
