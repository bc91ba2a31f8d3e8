"""`facekit train`: fit, with masks if asked; cut and fine-tune if asked; export."""

import copy
import json
import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from omegaconf import DictConfig, OmegaConf
from pytorch_lightning.utilities import rank_zero_only
from torch.utils.data import DataLoader

from facekit.core.card import ModelCard
from facekit.core.errors import FacekitError, check_at_least
from facekit.core.files import write_bytes
from facekit.core.parallel import usable_cores
from facekit.data.dataset import CropDataset
from facekit.data.photos import Photos
from facekit.evaluation.comparison import Comparison
from facekit.evaluation.protocols import Protocol
from facekit.export.to_onnx import export
from facekit.inference.engine import Compute
from facekit.inference.model_file import ModelFile
from facekit.jobs import settings
from facekit.jobs.crop_sets import Cropper, Unseen, as_unseen, set_aside
from facekit.jobs.prune_report import report
from facekit.models.fast_cpu import keep_freed_memory
from facekit.network import Network, read_checkpoint
from facekit.training.cut_callback import CutCallback
from facekit.training.mask_callback import MaskCallback
from facekit.training.recognition import RecognitionModule
from facekit.training.trainer import latest_metrics, make_trainer

log = logging.getLogger(__name__)

Loaders = tuple[DataLoader[Any], DataLoader[Any]]


class _KeepDense(pl.Callback):
    """Runs just before the cut."""

    network: Network

    def on_fit_end(self, trainer: pl.Trainer, module: Any) -> None:
        self.network = copy.deepcopy(module.network)


def is_main_process() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


def run(config: DictConfig, out: Path, preface: str | None = None) -> Comparison | None:
    """Returns parent against child if filters were cut."""
    masking = settings.masking_of(config)
    pruner = settings.pruner_of(config, masking)
    photos = settings.photos_of(config)
    _check(config, photos, out)
    pl.seed_everything(config.seed, workers=True, verbose=False)
    keep_freed_memory()
    network = network_of(config, out.name)
    masks: list[pl.Callback] = [MaskCallback(masking)] if masking else []
    dense = _KeepDense()
    cut = CutCallback(pruner, calibration_images=config.calibration_images, profile=config.profile)
    cutting = pruner.criterion is not None
    trainer = make_trainer(out, [*masks, dense, cut] if cutting else masks, **config.trainer)
    with tempfile.TemporaryDirectory() as folder:
        cropper = settings.cropper_of(config, network.card.crop_size, Path(folder))
        training, validation, final = _split(config, photos, cropper, cutting)
        write_bytes(out / "config.yaml", OmegaConf.to_yaml(config, resolve=True).encode())
        module, loaders = _module_and_loaders(config, network, training, validation)
        trainer.fit(module, *loaders, ckpt_path=config.resume, weights_only=True)
        if not cutting and module.network.card.calibration is None:
            # A step or time limit ended the last epoch before its validation.
            trainer.validate(module, loaders[1], verbose=False)
        metrics = {"training": latest_metrics(trainer)}
        if cutting:
            metrics["finetune"] = _finetune(config, module, loaders, masks, out / "finetune")
        if not is_main_process():
            return None
        write_bytes(out / "metrics.json", json.dumps(metrics, indent=1).encode())
        if not cutting:
            _save(module.network, out / "model")
            log.info(
                "Validation accuracy: %.2f%%. Wrote %s", 100 * metrics["training"]["val/accuracy"], out / "model.onnx"
            )
            return None
        parent = replace(dense.network, card=replace(dense.network.card, name=f"{out.name}-dense"))
        child = replace(module.network, card=replace(module.network.card, parent=parent.card.name))
        before, after = _save(parent, out / "dense"), _save(child, out / "model")
        return report(parent, child, before, after, final, cut.obstacles, Compute(), out / "report.html", preface)


def _check(config: DictConfig, photos: Photos, out: Path) -> None:
    check_at_least("batch_size", config.batch_size, 2)
    check_at_least("trainer.max_epochs", config.trainer.max_epochs, 1)
    check_at_least("finetune.epochs", config.finetune.epochs, 0)
    if not photos.people:
        raise FacekitError(f"{photos.source}: training needs a folder for each person, or a list that names them")
    if config.resume:
        read_checkpoint(config.resume)
    elif is_main_process() and any((out / name).exists() for name in ("checkpoints", "model.onnx", "model.ckpt")):
        raise FacekitError(f"{out}: holds another run; choose another `out`, or set resume={out}/checkpoints/last.ckpt")


def _finetune(
    config: DictConfig, module: RecognitionModule, loaders: Loaders, masks: list[pl.Callback], out: Path
) -> dict[str, float]:
    module.make_optimizer = settings.build(config.optimizer, lr=config.optimizer.lr * config.finetune.lr_share)
    trainer = make_trainer(out, masks, **{**config.trainer, "max_epochs": config.finetune.epochs, "max_steps": -1})
    if config.finetune.epochs:
        trainer.fit(module, *loaders)
    else:
        # The cut model still needs its threshold.
        trainer.validate(module, loaders[1], verbose=False)
    return latest_metrics(trainer)


def network_of(config: DictConfig, name: str) -> Network:
    arguments: Any = OmegaConf.to_container(config.backbone, resolve=True)
    architecture = arguments.pop("_target_")
    start = f"; started from {arguments['name']}" if arguments.get("pretrained") else ""
    card = ModelCard(
        name,
        input_size=tuple(arguments["input_size"]),
        licence=str(config.licence),
        training_data=f"{config.data.name or Path(str(config.data.root)).resolve().name}{start}",
    )
    return Network(settings.build(config.backbone).to(memory_format=torch.channels_last), architecture, arguments, card)


def _split(config: DictConfig, photos: Photos, cropper: Cropper, with_final: bool) -> tuple[Photos, Protocol, Unseen]:
    """A run that cuts tunes on its validation people, so its report needs yet others."""
    given = (
        cropper.protocol(config.eval.pairs, config.eval.images, photos)
        if config.eval.pairs or config.eval.images
        else None
    )
    photos = cropper.usable(photos)
    if with_final:
        training, validation, final = set_aside(photos, config.data.holdout, given)
    elif given:
        training, validation, final = photos, given, given
    else:
        training, held = photos.hold_out(config.data.holdout)
        validation = final = as_unseen(held)
    if not isinstance(validation, Protocol):
        raise FacekitError(f"{photos.source}: the held-out people have too few photos; raise data.holdout")
    return training, validation, final


def _module_and_loaders(
    config: DictConfig, network: Network, training: Photos, validation: Protocol
) -> tuple[RecognitionModule, Loaders]:
    classes, labels = np.unique(training.people or [], return_inverse=True)
    size = network.card.crop_size
    log.info(
        "Training on %s photos of %s people; validating on %s photos",
        f"{len(training):,}",
        f"{len(classes):,}",
        f"{len(validation.images):,}",
    )
    head = settings.build(config.head, classes=len(classes), embedding_size=config.backbone.embedding_size)
    module = RecognitionModule(network, head, settings.build(config.optimizer), validation, classes.tolist())
    # A last batch of one would break BatchNorm.
    batch_size = min(config.batch_size, len(training))
    crops = CropDataset(training.files, size, labels.tolist(), config.data.augment)
    workers = config.data.workers if config.data.workers is not None else min(8, usable_cores() // 4)
    return module, (
        DataLoader(crops, batch_size, shuffle=True, drop_last=True, num_workers=workers),
        DataLoader(CropDataset(validation.images, size), config.batch_size, num_workers=workers),
    )


def _save(network: Network, stem: Path) -> ModelFile:
    network.save(stem.with_suffix(".ckpt"))
    export(network).save(stem.with_suffix(".onnx"))
    return ModelFile.open(stem.with_suffix(".onnx"))
