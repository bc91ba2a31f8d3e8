"""`facekit prune`: compress a trained model."""

import itertools
import os
import tempfile
from pathlib import Path

import torch
from omegaconf import DictConfig

from facekit.core.errors import FacekitError
from facekit.core.files import COMPARISON, MODEL, REPORT, check_output
from facekit.core.parallel import usable_cores
from facekit.evaluation.comparison import Comparison
from facekit.export.to_onnx import load_parent
from facekit.jobs import settings
from facekit.jobs.compress import Plan, Target, compress
from facekit.models.fast_cpu import keep_freed_memory
from facekit.runtime.model_file import named_detector
from facekit.tasks.kinds import task_for


def run(config: DictConfig) -> Comparison | None:
    target = _target(config)
    if not config.pruning:
        raise FacekitError("pruning=none leaves nothing to do")
    torch.manual_seed(config.seed)
    torch.set_num_threads(usable_cores())
    keep_freed_memory()
    parent, baseline = load_parent(str(config.model))
    plan = Plan.checked(config, parent, baseline)
    parent.module.to("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        task = task_for(parent, settings.request_of(config, Path(scratch), cutting=True))
        comparison = compress(plan, task, parent, baseline, target)
    target.checkpoint.unlink()
    return comparison


def _target(config: DictConfig) -> Target:
    out = Path(str(config.out))
    detector = named_detector(config.data.detector)
    inputs = [str(x) for x in (config.model, config.profile, detector) if x]
    check_output(out, MODEL, *inputs)
    page = out.with_suffix(".report.html")
    check_output(page, REPORT, *inputs)
    check_output(page.with_suffix(".json"), COMPARISON, *inputs)
    # One that is there already holds the only copy of an earlier run's work.
    spares = (out.with_suffix(f".pruned{number or ''}.ckpt") for number in itertools.count())
    return Target(out.stem, out, next(path for path in spares if not os.path.lexists(path)), page)
