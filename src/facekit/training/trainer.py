"""A Lightning Trainer with facekit's checkpoints, logs and precision."""

import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from facekit.core.errors import FacekitError, first_line
from facekit.models.fast_cpu import has_fast_bfloat16

log = logging.getLogger(__name__)


def make_trainer(out: Path, callbacks: list[pl.Callback], **arguments: Any) -> pl.Trainer:
    _quieten_lightning()
    if arguments["precision"] == "auto":
        on_gpu = torch.cuda.is_available() and arguments["accelerator"] != "cpu"
        arguments["precision"] = (
            "bf16-mixed" if has_fast_bfloat16(torch.device("cuda" if on_gpu else "cpu")) else "32-true"
        )
    saving: dict[str, Any] = {
        "dirpath": out / "checkpoints",
        "enable_version_counter": False,
        "save_on_train_epoch_end": True,
    }
    checkpoints = [
        ModelCheckpoint(filename="last", **saving),
        ModelCheckpoint(filename="best", monitor="val/accuracy", mode="max", **saving),
    ]
    bars = [TQDMProgressBar()] if sys.stdout.isatty() else [_EpochLines()]
    try:
        return pl.Trainer(
            logger=CSVLogger(out, name="", version=""),
            callbacks=[*callbacks, *checkpoints, *bars],
            enable_progress_bar=sys.stdout.isatty(),
            enable_model_summary=False,
            num_sanity_val_steps=0,
            log_every_n_steps=1,
            **arguments,
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise FacekitError(f"trainer: {first_line(error)}") from error


class _EpochLines(pl.Callback):
    """Progress for a log file, which a bar would flood."""

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            log.info(
                "Epoch %s: %s",
                trainer.current_epoch + 1,
                ", ".join(f"{key} {x:.4f}" for key, x in latest_metrics(trainer).items()),
            )


def latest_metrics(trainer: pl.Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def _quieten_lightning() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in ("does not have many workers", "exists and is not empty", "LeafSpec"):
        warnings.filterwarnings("ignore", f".*{advice}")
