"""From a resolved configuration to objects."""

import copy
import functools
import importlib.util
import os
import re
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import hydra
import torch
from omegaconf import DictConfig, OmegaConf

from facekit.core.card import ModelCard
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
from facekit.runtime.engine import Compute
from facekit.tasks.base import Data, Request, Scoring, Training
from facekit.training.module import Recipe
from facekit.training.trainer import cores_for_each_gpu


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


def as_dictionary(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True)


def pruner_of(config: DictConfig) -> Pruner:
    criterion, rule, budget = config.pruning.get("criterion"), config.pruning.get("mask"), Budget(**config.budget)
    if not budget.kind and config.pruning.get("default_macs"):
        budget = replace(budget, macs=config.pruning.default_macs)
    layers = LayerSelector(**config.layers)
    masking = Masking(build(rule), layers) if rule else None
    return Pruner(criterion and build(criterion), budget, layers, Recovery(**config.recover), masking, **config.cut)


def compute_of(config: DictConfig) -> Compute:
    return Compute(**{str(key): value for key, value in config.compute.items() if value is not None})


def int8_of(config: DictConfig) -> bool | None:
    """A precision that the user has fixed decides it too."""
    int8, precision = config.int8, config.compute.precision
    if int8 not in (None, True, False):
        raise FacekitError(f"int8 is {int8!r}; it must be true, false or null")
    if precision and int8 is not None and int8 != (precision == "int8"):
        raise FacekitError(f"int8={str(int8).lower()} and compute.precision={precision} contradict each other")
    return precision == "int8" if precision else int8


def loading_of(config: DictConfig) -> Loading:
    check_at_least("batch_size", config.batch_size, 2)
    check_at_least("seed", config.seed, 0)
    workers = config.data.workers
    if workers is None:
        # On a CPU, loading is a small share of a step. A GPU leaves all the cores to it.
        on_gpu = torch.cuda.is_available() and OmegaConf.select(config, "trainer.accelerator") != "cpu"
        workers = min(16, cores_for_each_gpu() if on_gpu else usable_cores() // 8)
    check_at_least("data.workers", workers, 0)
    return Loading(config.batch_size, workers, config.seed)


def recipe_of(config: DictConfig) -> Recipe:
    check_at_least("optimizer.lr", config.optimizer.lr, 0.0)
    schedule = Schedule(config.warm_up, config.minutes)
    return Recipe(build(config.optimizer), loading_of(config), schedule, config.freeze_norm, config.compile)


def loggers_of(config: DictConfig, out: Path) -> list[Any]:
    if config.trainer.get("logger") is False:
        return []
    if "logger" in config.trainer:
        raise FacekitError("trainer.logger: choose loggers with a group instead, such as logger=[csv,wandb]")
    return [build(logger, save_dir=str(out)) for logger in config.get("logger", {}).values()]


def training_of(config: DictConfig, recipe: Recipe, teacher: Network | None) -> Training:
    make_head = functools.partial(build, config.head) if config.head else None
    lessons = config.teacher_photos, config.teacher_features
    return Training(recipe, make_head, teacher, config.teacher_weight, bool(config.model), config.also_score, *lessons)


def request_of(config: DictConfig, scratch: Path, cutting: bool, training: Training | None = None) -> Request:
    data = {field.name: config.data[field.name] for field in fields(Data)}
    # YAML reads a folder named 2024 as a number.
    data["root"] = str(data["root"])
    return Request(Data(**data), Scoring(**config.eval), loading_of(config), scratch, cutting, training)


def network_of(config: DictConfig, name: str, start: Network | None = None, teacher: Network | None = None) -> Network:
    """A copy of `start`, or else the configured backbone. Its card credits all that it learns from."""
    if start:
        network = start.child(copy.deepcopy(start.module), name)
    else:
        arguments = as_dictionary(config.backbone)
        architecture = arguments.pop("_target_")
        size = arguments.get("input_size", [112, 112])
        if not isinstance(size, list) or len(size) != 2 or not all(isinstance(x, int) and x > 0 for x in size):
            raise FacekitError(f"backbone.input_size is {size!r}; it must be a height and a width, such as [112,112]")
        # A student must speak its teacher's language.
        fixed = {"embedding_size": teacher.embedding_size} if teacher and "embedding_size" in arguments else {}
        module = build(config.backbone, **fixed)
        # A backbone may know better, as a detector does, or one whose pretrained weights have a scaling of their own.
        facts: dict[str, Any] = {"input_size": tuple(size), **getattr(module, "card_facts", {})}
        card = ModelCard(name, **facts)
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
