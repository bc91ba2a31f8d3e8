"""From a resolved configuration to objects."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig

from facekit.core.errors import FacekitError, check_at_least, check_choice, check_share, first_line
from facekit.data.augmentation import PRESETS
from facekit.data.photos import Photos
from facekit.export.mtcnn import export_mtcnn
from facekit.inference.pipeline import Pipeline
from facekit.jobs.crop_sets import Cropper
from facekit.pruning.budget import Budget
from facekit.pruning.layers import LayerSelector
from facekit.pruning.masks.base import Masking
from facekit.pruning.pruner import Pruner
from facekit.pruning.recovery import Recovery


def build(config: DictConfig, **extra: Any) -> Any:
    try:
        return hydra.utils.instantiate(config, _convert_="all", **extra)
    except hydra.errors.InstantiationException as error:
        if isinstance(error.__cause__, FacekitError):
            raise error.__cause__ from None
        raise FacekitError(f"cannot build {config.get('_target_')}: {first_line(error.__cause__ or error)}") from error


def masking_of(config: DictConfig) -> Masking | None:
    rule = config.pruning.get("mask")
    return Masking(build(rule), LayerSelector(**config.layers)) if rule else None


def pruner_of(config: DictConfig, masking: Masking | None) -> Pruner:
    criterion, budget = config.pruning.get("criterion"), Budget(**config.budget)
    if not budget.kind and config.pruning.get("default_macs"):
        budget = replace(budget, macs=config.pruning.default_macs)
    check_at_least("calibration_images", config.calibration_images, 2)
    return Pruner(
        criterion and build(criterion),
        budget,
        LayerSelector(**config.layers),
        Recovery(**config.recover),
        masking,
        **config.cut,
    )


def cropper_of(config: DictConfig, size: tuple[int, int], folder: Path) -> Cropper:
    def pipeline() -> Pipeline:
        return Pipeline(detector=config.data.detector or os.environ.get("FACEKIT_DETECTOR") or export_mtcnn())

    return Cropper(size, folder, functools.cache(pipeline), config.data.aligned)


def photos_of(config: DictConfig) -> Photos:
    check_share("data.holdout", config.data.holdout)
    check_choice("data.augment", config.data.augment, tuple(PRESETS))
    return Photos.find(str(config.data.root), config.data.list)
