"""A Lightning Trainer with facekit's checkpoints, logs and precision."""

import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from facekit.core.errors import FacekitError, first_line
from facekit.core.parallel import usable_cores
from facekit.models.fast_cpu import has_fast_bfloat16
from facekit.network import read_checkpoint, write_checkpoint
from facekit.pruning.team import ALONE, Team

log = logging.getLogger(__name__)


def is_main_process() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


def make_trainer(out: Path, callbacks: list[pl.Callback], **arguments: Any) -> pl.Trainer:
    _quieten_lightning()
    if arguments["accelerator"] == "auto":
        # Lightning would take Apple's MPS, which has no float64 and on which nothing here has been run.
        arguments["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    on_gpu = torch.cuda.is_available() and arguments["accelerator"] != "cpu"
    if arguments["precision"] == "auto":
        bfloat16 = has_fast_bfloat16(torch.device("cuda" if on_gpu else "cpu"))
        arguments["precision"] = "bf16-mixed" if bfloat16 else "16-mixed" if on_gpu else "32-true"
    machines, processes = _launched()
    arguments["num_nodes"] = arguments["num_nodes"] or machines
    arguments["devices"] = arguments["devices"] or processes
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
    defaults: dict[str, Any] = {
        "logger": False,
        # Under SLURM, Lightning loads any `hpc_ckpt_*` that it finds here, even just to validate. None is written.
        "default_root_dir": out / "checkpoints",
        "enable_progress_bar": sys.stdout.isatty(),
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        "num_sanity_val_steps": 0,
        "benchmark": not arguments.get("deterministic"),
    }
    try:
        return pl.Trainer(callbacks=[*callbacks, *checkpoints, *bars], plugins=[_Checkpoints()], **defaults | arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise FacekitError(f"trainer: {first_line(error)}") from error


def fit(
    trainer: pl.Trainer, module: pl.LightningModule, resume: str | None = None, checkpoint: dict[str, Any] | None = None
) -> None:
    """`checkpoint` is the content of `resume`, which then is not read again."""
    assert isinstance(trainer.strategy.checkpoint_io, _Checkpoints)
    trainer.strategy.checkpoint_io.at_hand = checkpoint
    try:
        trainer.fit(module, ckpt_path=resume, weights_only=True)
    except SystemExit as error:
        # Lightning leaves with status 1 on Ctrl-C, and with 0, as if all were done, on SIGTERM.
        raise KeyboardInterrupt from error


def team_of(trainer: pl.Trainer) -> Team:
    return Team(trainer.global_rank, trainer.world_size) if torch.distributed.is_initialized() else ALONE


def cutting_device(trainer: pl.Trainer) -> torch.device:
    """Scoring and refitting need float64, which MPS lacks."""
    device = trainer.strategy.root_device
    return torch.device("cpu") if device.type == "mps" else device


def cores_for_each_gpu() -> int:
    # srun gives each process cores of its own, which must not be divided again.
    if SLURMEnvironment.detect() and {"SLURM_CPUS_PER_TASK", "SLURM_CPU_BIND_LIST"} & os.environ.keys():
        return min(usable_cores(), int(os.environ.get("SLURM_CPUS_PER_TASK", usable_cores())))
    return usable_cores() // torch.cuda.device_count()


def _launched() -> tuple[int, int]:
    """The machines, and the processes on each, that torchrun or srun has started."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        processes = int(os.environ["LOCAL_WORLD_SIZE"])
        return int(os.environ["WORLD_SIZE"]) // processes, processes
    if SLURMEnvironment.detect():
        machines = int(os.environ.get("SLURM_NNODES", 1))
        return machines, int(os.environ["SLURM_NTASKS"]) // machines
    return 1, 1


class _Checkpoints(TorchCheckpointIO):
    """Lightning's own writer moves a file in from the temporary folder, which is not atomic across disks."""

    # The checkpoint to resume, if it has been read already.
    at_hand: dict[str, Any] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Lightning saves one when SLURM requeues a job, in the middle of a step. `last.ckpt` is the one to resume.
        if not Path(path).name.startswith("hpc_ckpt_"):
            write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint, self.at_hand = self.at_hand, None
        return checkpoint or read_checkpoint(path)


class _EpochLines(Checkpoint):
    """Progress for a log file, which a bar would flood. As a `Checkpoint` it runs after all have logged."""

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # On every process, since reading the metrics gathers them.
        figures = ", ".join(f"{key} {x:.4f}" for key, x in latest_metrics(trainer).items())
        if trainer.is_global_zero:
            log.info("Epoch %s: %s", trainer.current_epoch + 1, figures)


def latest_metrics(trainer: pl.Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if not name.startswith("step/")}


def _quieten_lightning() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in (
        "does not have many workers",
        "exists and is not empty",
        "LeafSpec",
        "smaller than the logging interval",
        "in eval mode at the start",
        "Consider setting `persistent_workers",
        "Grad strides do not match",
        "ended before the epoch ended",
    ):
        warnings.filterwarnings("ignore", f".*{advice}")
