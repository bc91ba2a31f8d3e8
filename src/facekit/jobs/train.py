"""`facekit train`: fit, with masks if asked; compress and fine-tune if asked; export."""

import copy
import json
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytorch_lightning as pl
from omegaconf import DictConfig
from pytorch_lightning.loggers import WandbLogger
from torch import nn

from facekit.core.errors import FacekitError, check_at_least
from facekit.core.files import write_bytes
from facekit.evaluation.comparison import Comparison
from facekit.export.to_onnx import load_checked, load_parent
from facekit.jobs import run_folder, settings
from facekit.jobs.compress import Plan, compress, save_child
from facekit.jobs.verdict import judge_tuning, publish
from facekit.models.fast_cpu import keep_freed_memory
from facekit.network import Network, read_checkpoint
from facekit.pruning.graph.surgery import take_state
from facekit.pruning.team import Team
from facekit.runtime.model_file import ModelFile
from facekit.tasks.kinds import task_for
from facekit.training.mask_callback import STATISTICS_BATCHES, MaskCallback
from facekit.training.timed_checkpoint import TimedCheckpoint
from facekit.training.trainer import cutting_device, fit, is_main_process, latest_metrics, make_trainer, team_of

log = logging.getLogger(__name__)


def run(config: DictConfig, out: Path, preface: str | None = None) -> Comparison | None:
    """Returns parent against child, if filters were cut or a model was fine-tuned.

    `preface` opens the report's notes; `{photos}` in it becomes the number of training photos.
    """
    if not is_main_process():
        logging.getLogger("facekit").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        job = _Run(config, out, Path(scratch))
        comparison = job.finish(preface)
    for logger in job.trainer.loggers:
        # Lightning leaves its run open: a sweep's next job would log into it, and its last words would go to stdout.
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()
    return comparison


class _Run:
    def __init__(self, config: DictConfig, out: Path, scratch: Path) -> None:
        """Everything that may refuse the run, cheapest first. Nothing is written."""
        self.config, self.out = config, out
        self.resume = run_folder.checkpoint_to_resume(out, config.resume)
        self.checkpoint = read_checkpoint(self.resume) if self.resume else None
        if is_main_process():
            run_folder.check_free(out, self.resume)
        check_at_least("trainer.max_epochs", config.trainer.max_epochs, 1)
        check_at_least("finetune.epochs", config.finetune.epochs, 0)
        check_at_least("finetune.lr_share", config.finetune.lr_share, 0.0)
        check_at_least("checkpoint_minutes", config.checkpoint_minutes, 0.0)
        recipe = settings.recipe_of(config)
        pl.seed_everything(config.seed, verbose=False)
        keep_freed_memory()
        self.start: Network | None = None
        self.baseline: ModelFile | None = None
        if config.model and is_main_process():
            self.start, self.baseline = load_parent(str(config.model))
        elif config.model:
            self.start = Network.load(str(config.model))
        teacher = load_checked(str(config.teacher))[0] if config.teacher else None
        network = settings.network_of(config, out.name, self.start, teacher)
        if self.checkpoint:
            network = network.resuming(self.checkpoint, str(self.resume))
        self.plan = Plan.checked(config, network)
        self.masking, self.cutting = self.plan.pruner.masking, self.plan.pruner.criterion is not None
        if config.int8 and not self.cutting:
            raise FacekitError(
                "int8=true is for a run that cuts filters; otherwise use `facekit export --int8` after it"
            )
        self.trainer = self._trainer(out)
        training = settings.training_of(config, recipe, teacher)
        self.task = task_for(network, settings.request_of(config, scratch, self.cutting, training))
        self.module = self.task.module(training)
        if self.checkpoint:
            self.module.prepare_to_resume(self.checkpoint, str(self.resume), config.trainer.max_epochs)
        self.metrics: dict[str, dict[str, float]] = {}

    def _trainer(self, out: Path, **changes: int) -> pl.Trainer:
        masks = [MaskCallback(self.masking)] if self.masking else []
        timed = TimedCheckpoint(
            out / run_folder.LAST, self.config.checkpoint_minutes, STATISTICS_BATCHES if masks else 1
        )
        arguments = {**self.config.trainer, **changes, "logger": settings.loggers_of(self.config, out) or False}
        return make_trainer(out, [*masks, timed], **arguments)

    def finish(self, preface: str | None) -> Comparison | None:
        if is_main_process():
            run_folder.begin(self.out, self.config)
            for logger in self.trainer.loggers:
                logger.log_hyperparams(settings.as_dictionary(self.config))
        fit(self.trainer, self.module, self.resume, self.checkpoint)
        self.checkpoint = None
        self._record("training", self.trainer)
        if self.cutting:
            return self._compress(preface and preface.replace("{photos}", f"{len(self.task.splits.train):,}"))
        if not is_main_process():
            return None
        if self.start and self.baseline:
            return self._keep_better(self.start, self.baseline)
        self._save(self.module.network, "model")
        log.info("Wrote %s", self.out / "model.onnx")
        return None

    def _record(self, stage: str, trainer: pl.Trainer) -> None:
        metrics = latest_metrics(trainer)
        if not self.module.validated:
            # The fit ended between validations, or had nothing left to do.
            trainer.validate(self.module, verbose=False)
        self.metrics[stage] = metrics | latest_metrics(trainer)
        if is_main_process():
            write_bytes(self.out / "metrics.json", json.dumps(self.metrics, indent=1).encode())

    def _save(self, network: Network, stem: str) -> ModelFile:
        target = run_folder.target(self.out, stem, network.card.name)
        return save_child(self.task, self.baseline, network, target, self.plan.compute)

    def _compress(self, preface: str | None) -> Comparison | None:
        dense, baseline = copy.deepcopy(self.module.network), None
        name, dense.card = dense.card.name, replace(dense.card, name=f"{dense.card.name}-dense")
        if is_main_process():
            # First, so that a cut that fails does not take the training with it.
            saved = self._save(dense, "dense")
            baseline = self.baseline or saved
        dense.module.to(cutting_device(self.trainer))
        target = run_folder.target(self.out, "model", name)
        return compress(self.plan, self.task, dense, baseline, target, self._cut_and_finetune, self.module, preface)

    def _cut_and_finetune(self, prune: Callable[[Team], nn.Module]) -> nn.Module | None:
        config, module = self.config, self.module
        module.to(self.trainer.strategy.root_device).before_cut()
        module.to(cutting_device(self.trainer))
        try:
            take_state(module.backbone, prune(team_of(self.trainer)).state_dict())
        except FacekitError as error:
            raise FacekitError(f"{error}. The trained model is {self.out / 'dense.onnx'}") from error
        module.cpu().recipe = replace(
            module.recipe,
            optimizer=settings.build(config.optimizer, lr=config.optimizer.lr * config.finetune.lr_share),
            schedule=replace(module.recipe.schedule, minutes=None),
        )
        trainer = self._trainer(self.out / "finetune", max_epochs=config.finetune.epochs, max_steps=-1)
        if config.finetune.epochs:
            fit(trainer, module)
        self._record("finetune", trainer)
        return module.backbone if is_main_process() else None

    def _keep_better(self, start: Network, baseline: ModelFile) -> Comparison:
        out, compute = self.out, self.plan.compute
        comparison = self.task.compare(baseline, self._save(self.module.network, "tuned"), compute)
        # The parent would not have the zeros that were asked for.
        if revert := bool(comparison.worse()) and not self.masking:
            kept = baseline if baseline.card.calibration else self.task.calibrated(baseline, baseline, compute)
            replace(start, card=kept.card).save(out / "model.ckpt")
            kept.save(out / "model.onnx")
        else:
            for suffix in ("ckpt", "onnx"):
                (out / f"tuned.{suffix}").replace(out / f"model.{suffix}")
        verdict = judge_tuning(comparison, out / "model.onnx", revert)
        return publish(comparison, verdict, self.task.splits.overlap, out / "report.html")
