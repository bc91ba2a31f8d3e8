"""The one way from a trained network to a smaller file: check, cut, recover, export, calibrate, judge, report."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from omegaconf import DictConfig
from torch import nn

from facekit.core.errors import FacekitError, check_at_least
from facekit.evaluation.comparison import Comparison
from facekit.export.device import INT8_AIM, device_for
from facekit.export.to_onnx import export
from facekit.jobs import settings
from facekit.jobs.resume_file import ResumeFile
from facekit.jobs.verdict import describe_cut, judge_cut, publish
from facekit.network import Network
from facekit.pruning.device import Device
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.probe import Probe
from facekit.pruning.pruner import Pruned, Pruner
from facekit.pruning.team import ALONE, Team
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.runtime.quantisation import quantise_on
from facekit.tasks.base import Task
from facekit.training.module import TaskModule
from facekit.training.trainer import is_main_process

log = logging.getLogger(__name__)

# Runs the pruning that it is given, and returns the module to export: None in a process that has nothing to write.
Around = Callable[[Callable[[Team], nn.Module]], nn.Module | None]
# From how many pictures int8 takes its ranges.
INT8_PICTURES = 128
# A light model gets more calibration images, in about the same time.
CALIBRATION_MACS, LEAST_IMAGES, MOST_IMAGES = 1.3e11, 128, 1024


@dataclass(frozen=True)
class Plan:
    pruner: Pruner
    compute: Compute
    device: Device
    calibration_images: int
    # None leaves it to a latency budget.
    int8: bool | None

    @classmethod
    def checked(cls, config: DictConfig, network: Network, parent: ModelFile | None = None) -> "Plan":
        """Refuses, before any work, whatever cannot be done to a network of this shape."""
        images = config.calibration_images
        if images is None:
            macs = sum(layer.macs for layer in trace_layers(network.module, network.example))
            images = int(min(max(CALIBRATION_MACS // macs, LEAST_IMAGES), MOST_IMAGES))
        check_at_least("calibration_images", images, 2)
        pruner, compute = settings.pruner_of(config), settings.compute_of(config)
        int8 = settings.int8_of(config)
        device = device_for(network, compute, config.profile, int8, parent)
        # Processes that timed a model at once would disturb each other.
        if is_main_process():
            with torch.random.fork_rng([]):
                pruner.check(network.module, network.example, device)
        return cls(pruner, compute, device, images, int8)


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
    around: Around = lambda prune: prune(ALONE),
    trained_by: TaskModule | None = None,
    preface: str | None = None,
) -> Comparison | None:
    """Prune `parent`, and write the child and its report against `baseline`.

    `train` goes `around` the pruning to run it in all its processes and to fine-tune after it. Its other processes
    have no baseline, and get no comparison.
    """
    results: list[tuple[Probe, Pruned]] = []
    job = plan.pruner, plan.compute, plan.calibration_images, plan.int8, task.request.data, task.request.loading
    resume = ResumeFile.beside(target.model, parent.module, *job)

    def prune(team: Team) -> nn.Module:
        probe = task.probe(parent, plan.calibration_images, trained_by)
        results.append((probe, plan.pruner.prune(parent.module, probe, plan.device, team, resume)))
        return results[0][1].model

    if (module := around(prune)) is None or baseline is None:
        return None
    ((probe, pruned),), child = results, parent.child(module, target.name)
    quantising = plan.int8 or pruned.float_layers is not None
    quantise = functools.partial(to_int8, probe=probe, float_layers=pruned.float_layers) if quantising else None
    saved = save_child(task, baseline, child, target, plan.compute, quantise)
    resume.path.unlink(missing_ok=True)
    log.info("Scoring it against its parent")
    comparison = task.compare(baseline, saved, plan.compute)
    widths = describe_cut(comparison, parent, child, pruned.obstacles)
    verdict = judge_cut(comparison, plan.pruner.budget, pruned.share, measured=bool(plan.device.latency_shares))
    return publish(comparison, verdict, task.splits.overlap, target.page, widths, preface)


def to_int8(model: ModelFile, probe: Probe, float_layers: Sequence[str] | None) -> ModelFile:
    """A budget that was met with all but `float_layers` in int8 keeps them so. None finds the sensitive layers."""
    log.info("Rounding to int8")
    inputs = torch.cat(probe.pieces)[:INT8_PICTURES].cpu().contiguous().numpy()
    return quantise_on(model, inputs, INT8_AIM if float_layers is None else None, float_layers or ()).model


def save_child(
    task: Task,
    parent: ModelFile | None,
    child: Network,
    target: Target,
    compute: Compute,
    quantise: Callable[[ModelFile], ModelFile] | None = None,
) -> ModelFile:
    """Export, calibrate against the parent if there is one, and write the model and its checkpoint."""
    # Hours of training must outlive a failed export.
    child.save(target.checkpoint)
    try:
        model = quantise(export(child)) if quantise else export(child)
        # Its threshold is for the arithmetic that it was made for, even where this machine prefers floats.
        compute = replace(compute, precision="int8") if model.card.quantised else compute.without_int8()
        model = task.calibrated(parent, model, compute) if parent else model
    except FacekitError as error:
        raise FacekitError(f"{error}; the weights are in {target.checkpoint}") from error
    model.save(target.model)
    if parent:
        replace(child, card=replace(model.card, quantised=False)).save(target.checkpoint)
    return ModelFile.open(target.model)
