"""What `train` and `prune` leave to the kind of model: its data, its loss and its scores."""

from pathlib import Path
from typing import Protocol

from omegaconf import DictConfig

from facekit.core.card import DETECTION
from facekit.evaluation.comparison import Comparison
from facekit.jobs.detection import DetectionTask
from facekit.jobs.recognition import RecognitionTask
from facekit.network import Network
from facekit.pruning.probe import Probe
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.training.module import Recipe, TaskModule


class Task(Protocol):
    """`module` or `probe` comes first, and sets aside the data that the others use."""

    def module(self, recipe: Recipe, teacher: Network | None, cutting: bool) -> TaskModule: ...

    def probe(self) -> Probe: ...

    def calibrated(self, parent: ModelFile, child: ModelFile, compute: Compute) -> ModelFile: ...

    def compare(self, parent: ModelFile, child: ModelFile, compute: Compute) -> Comparison: ...


def task_for(config: DictConfig, network: Network, scratch: Path) -> Task:
    return (DetectionTask if network.card.task == DETECTION else RecognitionTask)(config, network, scratch)
