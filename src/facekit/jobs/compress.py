"""The one way from a trained network to a smaller file: check, cut, recover, export, calibrate, judge, report."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from omegaconf import DictConfig
from torch import nn

from facekit.core.errors import FacekitError, check_at_least
from facekit.evaluation.comparison import Comparison
from facekit.export.device import device_for
from facekit.export.to_onnx import export
from facekit.jobs import settings
from facekit.jobs.verdict import describe_cut, judge_cut, publish
from facekit.network import Network
from facekit.pruning.device import Device
from facekit.pruning.pruner import Pruned, Pruner
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.tasks.base import Task
from facekit.training.module import TaskModule
from facekit.training.trainer import is_main_process

# Runs the cut that it is given, and returns the module to export: None in a process that has nothing to write.
Around = Callable[[Callable[[], nn.Module]], nn.Module | None]


@dataclass(frozen=True)
class Plan:
    pruner: Pruner
    compute: Compute
    device: Device
    calibration_images: int

    @classmethod
    def checked(cls, config: DictConfig, network: Network) -> "Plan":
        """Refuses, before any work, whatever cannot be done to a network of this shape."""
        check_at_least("calibration_images", config.calibration_images, 2)
        pruner, compute = settings.pruner_of(config), settings.compute_of(config)
        device = device_for(network, compute, config.profile)
        # Processes that timed a model at once would disturb each other.
        if is_main_process():
            with torch.random.fork_rng([]):
                pruner.check(network.module, network.example, device)
        return cls(pruner, compute, device, config.calibration_images)


@dataclass(frozen=True)
class Target:
    """Where a model and its report go."""

    # What the card calls it.
    name: str
    model: Path
    checkpoint: Path
    page: Path


def compress(
    plan: Plan,
    task: Task,
    parent: Network,
    baseline: ModelFile | None,
    target: Target,
    around: Around = operator.call,
    trained_by: TaskModule | None = None,
    preface: str | None = None,
) -> Comparison | None:
    """Prune `parent`, and write the child and its report against `baseline`.

    `train` goes `around` the cut to run it in one process and to fine-tune after it. Its other processes have no
    baseline, and get no comparison.
    """
    results: list[Pruned] = []

    def cut() -> nn.Module:
        probe = task.probe(parent, plan.calibration_images, trained_by)
        results.append(plan.pruner.prune(parent.module, probe, plan.device))
        return results[0].model

    if (module := around(cut)) is None or baseline is None:
        return None
    child = parent.child(module, target.name)
    comparison = task.compare(baseline, save_child(task, baseline, child, target, plan.compute), plan.compute)
    widths = describe_cut(comparison, parent, child, results[0].obstacles)
    verdict = judge_cut(comparison, plan.pruner.budget, results[0].share, measured=bool(plan.device.latency_shares))
    return publish(comparison, verdict, task.splits.overlap, target.page, widths, preface)


def save_child(task: Task, parent: ModelFile | None, child: Network, target: Target, compute: Compute) -> ModelFile:
    """Export, calibrate against the parent if there is one, and write the model and its checkpoint."""
    # Hours of training must outlive a failed export.
    child.save(target.checkpoint)
    try:
        model = export(child)
        model = task.calibrated(parent, model, compute) if parent else model
    except FacekitError as error:
        raise FacekitError(f"{error}; the weights are in {target.checkpoint}") from error
    model.save(target.model)
    if parent:
        replace(child, card=model.card).save(target.checkpoint)
    return ModelFile.open(target.model)
