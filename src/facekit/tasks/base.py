"""What `train` and `prune` leave to the kind of model: its data, its loss, its threshold and its scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from facekit.core.errors import FacekitError, check_at_least, check_share
from facekit.data.loaders import Loading
from facekit.evaluation.comparison import Comparison
from facekit.network import Network
from facekit.pruning.probe import Probe
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.training.module import Recipe, TaskModule

Train = TypeVar("Train")
HeldOut = TypeVar("HeldOut")


@dataclass(frozen=True)
class Data:
    """The `data.*` settings, which conf/data/folder.yaml describes."""

    root: str
    list: str | None
    aligned: bool | None
    detector: str | None
    labelled: bool
    holdout: float
    augment: str
    window: int
    windows_a_photo: int

    def __post_init__(self) -> None:
        check_share("data.holdout", self.holdout)
        check_at_least("data.windows_a_photo", self.windows_a_photo, 1)


@dataclass(frozen=True)
class Scoring:
    """The `eval.*` settings: the user's own photos for the report."""

    pairs: str | None
    images: str | None
    labels: str | None

    @property
    def given(self) -> bool:
        return bool(self.pairs or self.images)


@dataclass(frozen=True)
class Training:
    recipe: Recipe
    # Takes `classes` and `embedding_size`. None trains without labels.
    make_head: Callable[..., Any] | None
    teacher: Network | None
    teacher_weight: float
    # Whether the network starts from a trained model.
    pretrained: bool
    also_score: Sequence[str] | None
    # If set, the teacher runs once, on this many photos of each person.
    teacher_photos: int | None = None
    # The weight of the inner features that it gave then.
    teacher_features: float = 0.0

    def __post_init__(self) -> None:
        check_at_least("teacher_weight", self.teacher_weight, 0.0)
        check_at_least("teacher_features", self.teacher_features, 0.0)
        if self.teacher_photos is not None:
            check_at_least("teacher_photos", self.teacher_photos, 1)
        elif self.teacher_features:
            raise FacekitError("teacher_features needs teacher_photos; set that, or teacher_features=0")


@dataclass(frozen=True)
class Request:
    """What a job asks of a task."""

    data: Data
    scoring: Scoring
    loading: Loading
    # For files that are needed only while the job runs.
    scratch: Path
    # A cut is tuned on held-out photos, so the report then needs yet others.
    cutting: bool
    # None if the job only prunes.
    training: Training | None


@dataclass(frozen=True)
class Splits(Generic[Train, HeldOut]):
    train: Train
    # Validates, steers a cut and sets the threshold.
    tuning: HeldOut
    # What the report scores.
    final: HeldOut
    # What `final` shares with `train`, in words. Empty if nothing was found.
    overlap: str = ""


class Task(ABC):
    """Making one checks its settings, then reads and splits the data. It never changes afterwards."""

    splits: Splits[Any, Any]

    def __init__(self, network: Network, request: Request) -> None:
        self.network, self.request = network, request

    @abstractmethod
    def module(self, training: Training) -> TaskModule:
        """The Lightning module that trains the network."""

    @abstractmethod
    def probe(self, parent: Network, images: int, trained_by: TaskModule | None = None) -> Probe:
        """For pruning `parent`, with that many calibration images. A module that trained it may lend its loss."""

    @abstractmethod
    def calibrated(self, parent: ModelFile, child: ModelFile, compute: Compute) -> ModelFile:
        """The child, with a threshold that does for it what the parent's did."""

    @abstractmethod
    def compare(self, parent: ModelFile, child: ModelFile, compute: Compute) -> Comparison:
        """Both models on the final split."""
