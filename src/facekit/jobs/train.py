"""`facekit train`: fit, with masks if asked; cut and fine-tune if asked; export."""

import copy
import json
import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig, OmegaConf

from facekit.core.errors import FacekitError, check_at_least
from facekit.core.files import write_bytes
from facekit.evaluation.comparison import Comparison
from facekit.export.to_onnx import export
from facekit.jobs import settings
from facekit.jobs.prune_report import report
from facekit.jobs.tasks import Task, task_for
from facekit.models.fast_cpu import keep_freed_memory
from facekit.network import Network, read_checkpoint
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.training.cut_callback import CutCallback
from facekit.training.mask_callback import MaskCallback
from facekit.training.module import TaskModule
from facekit.training.trainer import fit, is_main_process, latest_metrics, make_trainer

log = logging.getLogger(__name__)


class _KeepDense(pl.Callback):
    """Runs just before the cut."""

    network: Network

    def on_fit_end(self, trainer: pl.Trainer, module: Any) -> None:
        self.network = copy.deepcopy(module.network)


def run(config: DictConfig, out: Path, preface: str | None = None) -> Comparison | None:
    """Returns parent against child, if filters were cut or a model was fine-tuned."""
    if not is_main_process():
        logging.getLogger("facekit").setLevel(logging.ERROR)
    masking = settings.masking_of(config)
    pruner = settings.pruner_of(config, masking)
    resume = _checkpoint_to_resume(config, out)
    check_at_least("trainer.max_epochs", config.trainer.max_epochs, 1)
    check_at_least("finetune.epochs", config.finetune.epochs, 0)
    recipe = settings.recipe_of(config)
    pl.seed_everything(config.seed, verbose=False)
    keep_freed_memory()
    start = Network.load(str(config.model)) if config.model else None
    teacher = Network.load(str(config.teacher)) if config.teacher else None
    network = settings.network_of(config, out.name, start, teacher)
    masks: list[pl.Callback] = [MaskCallback(masking)] if masking else []
    dense = _KeepDense()
    cut = CutCallback(pruner, calibration_images=config.calibration_images, profile=config.profile)
    cutting = pruner.criterion is not None
    # Before any work, which proves that the result can be written too.
    before = export(start) if start and is_main_process() else None
    trainer = make_trainer(out, [*masks, dense, cut] if cutting else masks, **config.trainer)
    with tempfile.TemporaryDirectory() as folder:
        task = task_for(config, network, Path(folder))
        module = task.module(recipe, teacher, cutting)
        if is_main_process():
            write_bytes(out / "config.yaml", OmegaConf.to_yaml(config, resolve=True).encode())
        fit(trainer, module, resume)
        metrics = {"training": _metrics(trainer, module, validate=not cutting)}
        if cutting:
            metrics["finetune"] = _finetune(config, module, masks, out / "finetune")
        if not is_main_process():
            return None
        write_bytes(out / "metrics.json", json.dumps(metrics, indent=1).encode())
        child = module.network
        if cutting:
            parent = replace(dense.network, card=replace(dense.network.card, name=f"{out.name}-dense"))
            child = replace(child, card=replace(child.card, parent=parent.card.name))
            uncut, after = _save(parent, out / "dense"), _save(child, out / "model")
            comparison = task.compare(before or uncut, after, Compute())
            return report(comparison, parent, child, cut.obstacles, out / "report.html", preface)
        if start and before:
            return _keep_better(task, start, before, child, out, revert=not masking)
        _save(child, out / "model")
        log.info("Wrote %s", out / "model.onnx")
        return None


def _checkpoint_to_resume(config: DictConfig, out: Path) -> str | None:
    last = out / "checkpoints/last.ckpt"
    resume = (str(last) if last.exists() else None) if config.resume == "auto" else config.resume
    if resume:
        read_checkpoint(resume)
    elif is_main_process() and any(path.exists() for path in (last, out / "model.onnx", out / "model.ckpt")):
        raise FacekitError(f"{out}: holds another run; choose another `out`, or set resume=auto to go on with it")
    return resume


def _metrics(trainer: pl.Trainer, module: TaskModule, validate: bool) -> dict[str, float]:
    metrics = latest_metrics(trainer)
    if validate and not module.validated:
        # The fit ended between validations, or had nothing left to do.
        trainer.validate(module, verbose=False)
    return metrics | latest_metrics(trainer)


def _finetune(config: DictConfig, module: TaskModule, masks: list[pl.Callback], out: Path) -> dict[str, float]:
    module.recipe = replace(
        module.recipe,
        optimizer=settings.build(config.optimizer, lr=config.optimizer.lr * config.finetune.lr_share),
        schedule=replace(module.recipe.schedule, minutes=None),
    )
    trainer = make_trainer(out, masks, **{**config.trainer, "max_epochs": config.finetune.epochs, "max_steps": -1})
    if config.finetune.epochs:
        fit(trainer, module)
    return _metrics(trainer, module, validate=True)


def _keep_better(task: Task, start: Network, before: ModelFile, tuned: Network, out: Path, revert: bool) -> Comparison:
    after = _save(tuned, out / "tuned")
    comparison = task.compare(before, after, Compute())
    if not (worse := comparison.worse()):
        verdict = f"Fine-tuning did no harm on unseen data. {out / 'model.onnx'} is the tuned model."
    elif revert:
        verdict = f"Fine-tuning made it worse ({worse}), so {out / 'model.onnx'} is the parent; tuned.onnx is not."
    else:
        verdict = f"Fine-tuning with masks made it worse ({worse}). {out / 'model.onnx'} is the masked model."
    if worse and revert:
        start.save(out / "model.ckpt")
        (before if before.card.calibration else task.calibrated(before, before, Compute())).save(out / "model.onnx")
    else:
        for suffix in ("ckpt", "onnx"):
            (out / f"tuned.{suffix}").replace(out / f"model.{suffix}")
    comparison.notes[0] = verdict
    comparison.write(out / "report.html")
    return comparison


def _save(network: Network, stem: Path) -> ModelFile:
    network.save(stem.with_suffix(".ckpt"))
    export(network).save(stem.with_suffix(".onnx"))
    return ModelFile.open(stem.with_suffix(".onnx"))
