"""What training a recogniser and training a detector have in common."""

import inspect
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from facekit.core.card import ModelCard
from facekit.core.errors import FacekitError, first_line
from facekit.data.loaders import Loading
from facekit.models.fast_cpu import FastCpuBackward
from facekit.network import RECORD_KEY, WEIGHT_PREFIX, Network
from facekit.optim.schedule import Schedule
from facekit.pruning.graph.surgery import match_shapes
from facekit.training.running_statistics import RunningStatistics

log = logging.getLogger(__name__)

# Reading the loss makes a GPU wait, so it is not read at every step.
CHECK_STEPS = 16
# Compiling takes minutes. On a CPU it has been measured to gain nothing.
STEPS_TO_REPAY_COMPILING = 20_000


@dataclass(frozen=True)
class Recipe:
    # Takes groups of named parameters.
    optimizer: Callable[..., torch.optim.Optimizer]
    loading: Loading = field(default_factory=lambda: Loading(64))
    schedule: Schedule = field(default_factory=Schedule)
    # Keep BatchNorm's statistics, which a few photos would spoil.
    freeze_norm: bool = False
    # None compiles long runs on a GPU.
    compile: bool | None = None

    @property
    def optimizer_name(self) -> str:
        return getattr(self.optimizer, "func", self.optimizer).__name__


class TaskModule(pl.LightningModule, ABC):
    """A batch starts with uint8 RGB pictures. Without `data`, hand the Trainer a loader of your own."""

    collate: Any = None

    def __init__(self, network: Network, recipe: Recipe, data: Any = None, teacher: Network | None = None) -> None:
        super().__init__()
        self.backbone, self.recipe, self.data, self.teacher = network.module, recipe, data, teacher
        self._network = network
        self._compiled: Callable[[Tensor], Any] | None = None
        self._seconds, self._clock, self._images, self._epoch_start = 0.0, 0.0, 0, 0.0
        # Of the run's minutes, the seconds that went before its first step.
        self._seconds_before = 0.0
        # The share of the schedule that has passed.
        self.done = 0.0
        self._loss_was_finite = True
        # Of the epoch in which a resumed run goes on.
        self._batches_done = 0
        self._statistics: RunningStatistics | None = None
        # Whether the weights have been scored as they now are.
        self.validated = False

    @abstractmethod
    def loss(self, batch: Any) -> Tensor: ...

    def before_cut(self) -> None:
        """Every process calls this before the first one cuts alone."""
        self._weights_change()
        self._statistics = None

    def from_all_processes(self, parts: list[Any]) -> list[Any]:
        if self.trainer.world_size == 1:
            return parts
        gathered: list[Any] = [None] * self.trainer.world_size
        torch.distributed.all_gather_object(gathered, parts)
        return [part for process in gathered for part in process]

    @property
    def network(self) -> Network:
        """With the backbone as it is now: a cut replaces its layers."""
        return replace(self._network, module=self.backbone)

    def _weights_change(self) -> None:
        self.validated = False
        self._network = replace(self._network, card=replace(self._network.card, calibration=None))

    def forward(self, pixels: Tensor) -> Any:
        inputs = self.network.inputs(pixels)
        if self._compiled and self.training:
            try:
                return self._compiled(inputs)
            except torch._dynamo.exc.TorchDynamoException as error:
                # Many cluster images have no C compiler.
                log.warning("Training goes on without torch.compile, which failed: %s", first_line(error))
                self._compiled = None
        with FastCpuBackward() if inputs.is_cpu else nullcontext():
            return self.backbone(inputs)

    def setup(self, stage: str) -> None:
        self.train().backbone.to(memory_format=torch.channels_last)
        for module in self.backbone.modules():
            if isinstance(module, _BatchNorm) and self.recipe.freeze_norm:
                module.eval()
        self._seconds = 0.0

    def train_dataloader(self) -> Any:
        trainer, loading = self.trainer, self.recipe.loading
        # Just after a resume, `current_epoch` is still one behind.
        epoch = trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
        done, self._batches_done = self._batches_done, 0
        return loading.training(self.data, epoch, trainer.global_rank, trainer.world_size, self.collate, done)

    def on_train_start(self) -> None:
        if self.teacher:
            self.teacher.module.eval().to(self.device).to(memory_format=torch.channels_last)
        wanted = self.recipe.compile
        if wanted is None and self.device.type == "cuda":
            minutes = self.recipe.schedule.minutes
            wanted = minutes >= 60 if minutes else self.trainer.estimated_stepping_batches >= STEPS_TO_REPAY_COMPILING
        # The method, not the module: that would be registered, and saved, a second time.
        self._compiled = torch.compile(self.backbone.forward) if wanted else None
        self._statistics = RunningStatistics(self.backbone)
        self._clock = time.monotonic()
        # Lightning does not start an epoch again that a run resumes in.
        self.on_train_epoch_start()

    @contextmanager
    def before_the_schedule(self) -> Iterator[None]:
        """For work that counts in the run's minutes, while the learning rate waits. A resume is not charged again."""
        start = time.monotonic()
        yield
        self._clock = self._epoch_start = time.monotonic()
        if not self.global_step:
            self._seconds_before = self.trainer.strategy.broadcast(self._clock - start)

    def on_train_epoch_start(self) -> None:
        self._weights_change()
        self._images, self._epoch_start = 0, time.monotonic()

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        # Dropout and sampling then go on after a resume as they would have.
        seeds = [self.recipe.loading.seed, self.current_epoch, index, self.global_rank]
        torch.manual_seed(int(np.random.default_rng(seeds).integers(2**62)))
        if self._statistics and index % CHECK_STEPS == 0:
            self._statistics.mend()
        schedule, now = self.recipe.schedule, time.monotonic()
        self._seconds, self._clock = self._seconds + now - self._clock, now
        if schedule.minutes:
            # Clocks differ, and the rate must not.
            self._seconds = self.trainer.strategy.broadcast(self._seconds)
        done = schedule.done(self.trainer, index, self._seconds, self._seconds_before)
        self.done = min(done, 1)
        for group, rate in zip(self.trainer.optimizers[0].param_groups, self._rates, strict=True):
            group["lr"] = rate * schedule.factor(done)
        if done >= 1:
            self.trainer.should_stop = True

    def training_step(self, batch: Any, index: int) -> Tensor:
        loss = self.loss(batch)
        if index % CHECK_STEPS == 0:
            # In float16 one overflow is no harm: the step is skipped.
            finite = bool(loss.isfinite())
            if not (finite or self._loss_was_finite):
                raise self._diverged()
            self._loss_was_finite = finite
        self.log("train/loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch[0]))
        self.log_dict({"step/loss": loss, "step/lr": self.trainer.optimizers[0].param_groups[0]["lr"]}, prog_bar=True)
        self._images += len(batch[0]) * self.trainer.world_size
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        self._speed = self._images / (time.monotonic() - self._epoch_start)

    def on_train_epoch_end(self) -> None:
        if self._images:
            self.log("train/images_per_second", self._speed, sync_dist=True)

    def on_validation_start(self) -> None:
        self._check_weights()
        self.validated = True
        if self.teacher:
            self.teacher.module.to(self.device)

    def _check_weights(self) -> None:
        if self._statistics:
            self._statistics.mend()
        if not all(value.isfinite().all() for value in self.backbone.state_dict().values()):
            raise self._diverged()

    def _diverged(self) -> FacekitError:
        return FacekitError(
            f"training diverged by step {self.global_step}; the checkpoints are from before that. Lower optimizer.lr"
        )

    def parameter_groups(self) -> list[dict[str, Any]]:
        named = [(name, x) for name, x in self.backbone.named_parameters() if x.requires_grad]
        # Decay pulls BatchNorm's scales and PReLU's slopes to zero for no gain.
        return [
            {"params": [(name, x) for name, x in named if x.ndim > 1]},
            {"params": [(name, x) for name, x in named if x.ndim <= 1], "weight_decay": 0.0},
        ]

    def configure_optimizers(self) -> Any:
        make = self.recipe.optimizer
        # A fused step undoes float16's loss scaling itself, which is too late for clipping.
        scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        fused = inspect.signature(make).parameters.get("fused")
        extra = {"fused": True} if fused and fused.default is None and not scaled else {}
        optimizer = make([group for group in self.parameter_groups() if group["params"]], **extra)
        self._rates = [group["lr"] for group in optimizer.param_groups]
        return optimizer

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # The backbone alone: processes hold different class centres, and must scale its gradient alike.
        parameters: Iterable[Tensor] = self.backbone.parameters()
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(parameters, gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grad_norm_(parameters, gradient_clip_val, foreach=self.device.type != "mps")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_weights()
        checkpoint[RECORD_KEY], checkpoint["seconds"] = self.network.record(), self._seconds
        checkpoint["optimizer"], checkpoint["seconds_before"] = self.recipe.optimizer_name, self._seconds_before

    def prepare_to_resume(self, checkpoint: dict[str, Any], path: str, epochs: int) -> None:
        """Refuse a checkpoint that does not fit, before the Trainer has written anything, or else take its shapes."""
        if not isinstance(checkpoint, dict) or not checkpoint.get("optimizer_states") or RECORD_KEY not in checkpoint:
            raise FacekitError(f"{path}: holds only a model; to start from it, give it as model=")
        if (name := checkpoint.get("optimizer")) != self.recipe.optimizer_name:
            raise FacekitError(f"{path}: was trained with {name}; resume with its settings")
        if checkpoint["epoch"] >= epochs:
            raise FacekitError(f"{path}: is from epoch {checkpoint['epoch'] + 1}, past trainer.max_epochs={epochs}")
        state = checkpoint["state_dict"]
        match_shapes(self.backbone, {key.removeprefix(WEIGHT_PREFIX): value for key, value in state.items()})
        if state.keys() != self.state_dict().keys():
            raise FacekitError(f"{path}: has another backbone or head; resume with its settings")
        # The weights go on with the input scaling that they were trained with.
        saved = ModelCard.from_json(json.loads(checkpoint[RECORD_KEY])["card"], path)
        self._network = replace(self._network, card=replace(self._network.card, mean=saved.mean, std=saved.std))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._seconds, self._seconds_before = checkpoint["seconds"], checkpoint.get("seconds_before", 0.0)
        progress = checkpoint["loops"]["fit_loop"]
        epochs, batches = progress["epoch_progress"]["current"], progress["epoch_loop.batch_progress"]["current"]
        self._batches_done = batches["processed"] if epochs["processed"] < epochs["started"] else 0
