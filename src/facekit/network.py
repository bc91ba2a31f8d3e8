"""A torch model with what it takes to build it again: from tensors and JSON, never from code in a file."""

import importlib
import json
import pickle
import pkgutil
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from facekit.core.card import ModelCard
from facekit.core.errors import FacekitError, first_line
from facekit.core.files import PathLike, atomic_path
from facekit.inference.detectors.base import Detector
from facekit.inference.detectors.families import FAMILIES
from facekit.inference.detectors.single_shot import SingleShot
from facekit.models import backbones
from facekit.models.arcface_torch import read_backbone
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.models.onnx_graph.reader import read_graph
from facekit.pruning.graph.surgery import match_shapes
from facekit.pruning.probe import evaluating
from facekit.runtime.model_file import ModelFile
from facekit.runtime.preprocessing import plain_graph
from facekit.runtime.samples import sample_pixels

FORMAT_VERSION = 2
RECORD_KEY = "facekit"
WEIGHT_PREFIX = "backbone."


@dataclass(frozen=True)
class InputShape:
    """A model takes either batches of pictures of one size, or single pictures of any size."""

    # As an ONNX file declares it, with a name for each free axis.
    declared: tuple[int | str, ...]
    # Two ways to fill the free axes, as (count, height, width), with which to try a model.
    trials: tuple[tuple[int, int, int], ...]
    # The height and width at which to read or trace it.
    small: tuple[int, int]

    @classmethod
    def of(cls, card: ModelCard) -> Self:
        if size := card.input_size:
            return cls(("batch", 3, *size), ((1, *size), (5, *size)), size)
        return cls((1, 3, "height", "width"), ((1, 480, 640), (1, 160, 96)), (96, 128))


@dataclass
class Network:
    module: nn.Module
    # The class's dotted path, and the arguments that built it before any cut.
    architecture: str
    arguments: dict[str, Any]
    card: ModelCard

    @classmethod
    def from_onnx(cls, model: ModelFile) -> Self:
        """An int8 file gives its rounded weights as floats."""
        if (family := model.card.family) and not issubclass(FAMILIES.get(family, Detector), SingleShot):
            raise FacekitError(f"{model.source}: detectors of the {family} family cannot be trained or pruned")
        size = InputShape.of(model.card).small
        try:
            arguments, state = read_graph(plain_graph(model), (1, 3, *size))
            module = OnnxGraph(**arguments)
            module.load_state_dict(state)
            # With gradients on, so that an operator that would block them shows now.
            with torch.enable_grad():
                module.eval()(torch.zeros(2, 3, *size))
        except NotImplementedError as error:
            raise FacekitError(
                f"{model.source}: cannot be trained or pruned: torch has no match for {error}"
            ) from error
        except (RuntimeError, TypeError, ValueError, KeyError) as error:
            raise FacekitError(f"{model.source}: cannot be trained or pruned: {first_line(error)}") from error
        card = replace(model.card, quantised=False)
        return cls(module, f"{OnnxGraph.__module__}.{OnnxGraph.__name__}", arguments, card)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """From a checkpoint, or from anything that names an ONNX model."""
        if not is_checkpoint(path):
            return cls.from_onnx(ModelFile.open(path))
        return cls._from_checkpoint(read_checkpoint(path), path)

    @classmethod
    def _from_checkpoint(cls, checkpoint: dict[str, Any], path: PathLike) -> Self:
        try:
            if RECORD_KEY not in checkpoint:
                module, arguments = read_backbone(checkpoint)
                name = f"{type(module).__module__}.{type(module).__name__}"
                return cls(module, name, arguments, ModelCard(Path(path).stem))
            record = json.loads(checkpoint[RECORD_KEY])
            if record["format_version"] > FORMAT_VERSION:
                raise FacekitError(f"{path}: has checkpoint format {record['format_version']}; upgrade facekit")
            module = _own_architecture(record["architecture"], path)(**record["arguments"])
            weights = checkpoint["state_dict"].items()
            state = {key.removeprefix(WEIGHT_PREFIX): value for key, value in weights if key.startswith(WEIGHT_PREFIX)}
            match_shapes(module, state)
            module.load_state_dict(state)
            return cls(
                module.eval(),
                record["architecture"],
                record["arguments"],
                ModelCard.from_json(record["card"], path),
            )
        except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise FacekitError(f"{path}: not a checkpoint that facekit reads: {first_line(error)}") from error

    def resuming(self, checkpoint: dict[str, Any], path: PathLike) -> Self:
        """Format 1 read an ONNX file into other layers, so such a run goes on with the graph that it saved."""
        if not isinstance(self.module, OnnxGraph) or RECORD_KEY not in checkpoint:
            return self
        saved = self._from_checkpoint(checkpoint, path)
        if json.loads(checkpoint[RECORD_KEY])["format_version"] > 1 or saved.architecture != self.architecture:
            return self
        return replace(self, module=saved.module, arguments=saved.arguments)

    def record(self) -> str:
        """What a checkpoint holds beside the weights."""
        # Loading replaces the weights, so it must not download any.
        arguments = {key: value for key, value in self.arguments.items() if key != "pretrained"}
        values = {"architecture": self.architecture, "arguments": arguments, "card": self.card.to_json()}
        return json.dumps(values | {"format_version": FORMAT_VERSION})

    def save(self, path: PathLike) -> None:
        write_checkpoint({RECORD_KEY: self.record(), "state_dict": self.module.state_dict(prefix=WEIGHT_PREFIX)}, path)

    @property
    def example(self) -> Tensor:
        return self.inputs(sample_pixels(self.card, 2))

    @property
    def embedding_size(self) -> int:
        with evaluating(self.module), torch.no_grad():
            return self.module(self.example)[0].numel()

    def child(self, module: nn.Module, name: str) -> Self:
        return replace(self, module=module, card=self.card.child(name))

    def inputs(self, crops: np.ndarray | Tensor) -> Tensor:
        """From uint8 RGB [batch, height, width, 3] to what the module takes, on its device."""
        pixels = torch.as_tensor(crops, device=next(self.module.parameters()).device)
        pixels = pixels.flip(3) if self.card.colour == "BGR" else pixels
        # For whole rows, since torch is slow where the last axis is as short as three.
        mean, std = (torch.as_tensor(x, device=pixels.device).repeat(pixels.shape[2], 1) for x in self.card.scaling)
        return pixels.to(mean.dtype, copy=True).sub_(mean).div_(std).permute(0, 3, 1, 2)


def is_checkpoint(path: PathLike) -> bool:
    """Checkpoints are zip files, and the name is only a hint."""
    return zipfile.is_zipfile(path) or str(path).lower().endswith((".ckpt", ".pt", ".pth", ".safetensors"))


def write_checkpoint(checkpoint: dict[str, Any], path: PathLike) -> None:
    # One from training holds each person's name and class centre.
    with atomic_path(path, private=True) as temporary, temporary.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            # On a full disk, closing the archive fails too and hides the cause.
            raise error.__context__ or error from None


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise FacekitError(f"{path}: {error.strerror}") from error
    except pickle.UnpicklingError as error:
        raise FacekitError(f"{path}: not a checkpoint of plain tensors; facekit never runs a file's code") from error
    except (RuntimeError, EOFError, KeyError, IndexError, ValueError, SafetensorError) as error:
        raise FacekitError(f"{path}: not a checkpoint, or cut short") from error


def _own_architecture(name: str, source: PathLike) -> Callable[..., nn.Module]:
    """A network defined in a file of `models/backbones`, or the ONNX graph."""
    home, _, class_name = name.rpartition(".")
    homes = [f"{backbones.__name__}.{file.name}" for file in pkgutil.iter_modules(backbones.__path__)]
    found = getattr(importlib.import_module(home), class_name, None) if home in (*homes, OnnxGraph.__module__) else None
    if isinstance(found, type) and issubclass(found, nn.Module) and found.__module__ == home:
        return found
    raise FacekitError(f"{source}: names code ({name}) that is not facekit's own; use the run's model.onnx")
