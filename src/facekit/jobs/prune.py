"""`facekit prune`: cut, refit, recover, export, report."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from omegaconf import DictConfig

from facekit.core.errors import FacekitError
from facekit.core.files import check_model_target
from facekit.data.dataset import CropDataset
from facekit.evaluation.comparison import Comparison, calibrate_child
from facekit.export.to_onnx import export
from facekit.inference.engine import Compute
from facekit.inference.model_file import ModelFile
from facekit.jobs import settings
from facekit.jobs.crop_sets import Unseen, set_aside
from facekit.jobs.prune_report import report
from facekit.models.fast_cpu import keep_freed_memory
from facekit.network import Network
from facekit.pruning.probe import Probe
from facekit.training.probes import BATCH, device_for, recognition_probe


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
    photos = settings.photos_of(config)
    photos = photos if config.data.labelled else replace(photos, people=None)
    with tempfile.TemporaryDirectory() as folder:
        cropper = settings.cropper_of(config, parent.card.crop_size, Path(folder))
        scoring = (
            cropper.protocol(config.eval.pairs, config.eval.images, photos)
            if config.eval.pairs or config.eval.images
            else None
        )
        rest, tuning, final = set_aside(cropper.usable(photos), config.data.holdout, scoring)
        probe = probe_of(config, parent, rest.files, tuning)
        pruned = pruner.prune(parent.module, probe, device)
        child = parent.child(pruned.model, out.stem)
        # Hours of recovery must outlive a failed export.
        child.save(out.with_suffix(".pruned.ckpt"))
        calibrate_child(before, export(child), tuning, compute).save(out)
        out.with_suffix(".pruned.ckpt").unlink()
        return report(
            parent,
            child,
            before,
            ModelFile.open(out),
            final,
            pruned.obstacles,
            compute,
            out.with_suffix(".report.html"),
        )


def probe_of(config: DictConfig, parent: Network, crops: list[str], tuning: Unseen) -> Probe:
    size = parent.card.crop_size
    chosen = torch.randperm(len(crops))[: config.calibration_images].split(BATCH)
    plain = CropDataset(crops, size)
    batches = [(parent.inputs(plain.batch(indices.tolist())[0]), None) for indices in chosen]
    varied = CropDataset(crops, size, augment=config.data.augment)
    return recognition_probe(parent, batches, lambda: map(parent.inputs, varied.endless(config.batch_size)), tuning)
