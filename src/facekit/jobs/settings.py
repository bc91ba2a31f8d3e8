"""From a resolved configuration to objects."""

import copy
import importlib.util
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
import torch
from omegaconf import DictConfig, OmegaConf

from facekit.core.card import DETECTION, RECOGNITION, ModelCard
from facekit.core.errors import FacekitError, check_at_least, first_line
from facekit.core.parallel import usable_cores
from facekit.data.loaders import Loading
from facekit.network import Network
from facekit.optim.schedule import Schedule
from facekit.pruning.budget import Budget
from facekit.pruning.graph.layers import LayerSelector
from facekit.pruning.masks.base import Masking
from facekit.pruning.pruner import Pruner
from facekit.pruning.repair.recovery import Recovery
from facekit.training.module import Recipe


def build(config: DictConfig, **extra: Any) -> Any:
    # A user's own class may be in the working folder, which an installed command does not search.
    packages = re.findall(r"_target_: (\w+)", OmegaConf.to_yaml(config))
    if not all(map(importlib.util.find_spec, packages)):
        sys.path.append(os.getcwd())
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


def recipe_of(config: DictConfig) -> Recipe:
    check_at_least("batch_size", config.batch_size, 2)
    check_at_least("optimizer.lr", config.optimizer.lr, 0.0)
    check_at_least("seed", config.seed, 0)
    workers = config.data.workers
    if workers is None:
        # On a CPU, loading is a small share of a step. A GPU leaves all the cores to it.
        on_gpu = torch.cuda.is_available() and config.trainer.accelerator != "cpu"
        workers = min(16, usable_cores() // (torch.cuda.device_count() if on_gpu else 8))
    check_at_least("data.workers", workers, 0)
    return Recipe(
        build(config.optimizer),
        Loading(config.batch_size, workers, config.seed),
        Schedule(config.warm_up, config.minutes),
        config.freeze_norm,
        config.compile,
    )


def network_of(config: DictConfig, name: str, start: Network | None = None, teacher: Network | None = None) -> Network:
    """A copy of `start`, or else the configured backbone. Its card credits all that it learns from."""
    if start:
        network = start.child(copy.deepcopy(start.module), name)
    else:
        arguments: Any = OmegaConf.to_container(config.backbone, resolve=True)
        architecture = arguments.pop("_target_")
        # A student must speak its teacher's language.
        matching = teacher and teacher.card.task == RECOGNITION and "embedding_size" in arguments
        fixed = {"embedding_size": teacher.embedding_size} if teacher and matching else {}
        module = build(config.backbone, **fixed)
        if family := getattr(module, "family", None):
            card = ModelCard(name, DETECTION, family, input_size=None, alignment=None)
        else:
            card = ModelCard(name, input_size=tuple(arguments.get("input_size", (112, 112))))
        network = Network(module, architecture, arguments | fixed, card)
    if teacher and teacher.card.task != network.card.task:
        raise FacekitError(f"{config.teacher}: is a {teacher.card.task} model, and cannot teach {network.card.task}")
    data = [config.data.name or Path(str(config.data.root)).resolve().name]
    if not start and config.backbone.get("pretrained"):
        data.append(f"started from {config.backbone.get('name', config.backbone.pretrained)}")
    sources = [source.card for source in (start, teacher) if source]
    data = [*(card.training_data for card in sources), *data]
    terms = [*(card.licence for card in sources), *([str(config.licence)] if config.licence else [])]
    card = replace(
        network.card,
        licence="; ".join(dict.fromkeys(terms)) or "unknown",
        training_data="; ".join(dict.fromkeys(map(str, data))),
    )
    return replace(network, card=card)
