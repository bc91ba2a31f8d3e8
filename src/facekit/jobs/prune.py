"""`facekit prune`: cut, refit, recover, export, report."""

import tempfile
from pathlib import Path

import torch
from omegaconf import DictConfig

from facekit.core.errors import FacekitError
from facekit.core.files import check_model_target
from facekit.evaluation.comparison import Comparison
from facekit.export.device import device_for
from facekit.export.to_onnx import export
from facekit.jobs import settings
from facekit.jobs.prune_report import report
from facekit.jobs.tasks import task_for
from facekit.models.fast_cpu import keep_freed_memory
from facekit.network import Network
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile


def run(config: DictConfig) -> Comparison:
    out = Path(str(config.out))
    check_model_target(out, str(config.model))
    pruner = settings.pruner_of(config, settings.masking_of(config))
    if pruner.criterion is None and pruner.masking is None:
        raise FacekitError("pruning=none leaves nothing to do")
    compute = Compute(**{key: value for key, value in config.compute.items() if value is not None})
    torch.manual_seed(config.seed)
    torch.set_num_threads(compute.threads)
    keep_freed_memory()
    parent = Network.load(str(config.model))
    # Before any work: this proves that torch runs the model as the runtimes do, and that it can be written.
    before = export(parent)
    parent.module.to("cuda" if torch.cuda.is_available() else "cpu")
    device = device_for(parent, compute, config.profile)
    with tempfile.TemporaryDirectory() as folder:
        task = task_for(config, parent, Path(folder))
        pruned = pruner.prune(parent.module, task.probe(), device)
        child = parent.child(pruned.model, out.stem)
        # Hours of recovery must outlive a failed export.
        child.save(out.with_suffix(".pruned.ckpt"))
        task.calibrated(before, export(child), compute).save(out)
        out.with_suffix(".pruned.ckpt").unlink()
        comparison = task.compare(before, ModelFile.open(out), compute)
        return report(comparison, parent, child, pruned.obstacles, out.with_suffix(".report.html"))
