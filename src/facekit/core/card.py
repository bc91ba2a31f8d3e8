"""The card: all that inference needs to know about a model, stored inside its file."""

import json
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from facekit.core.calibration import Bridge, Calibration
from facekit.core.errors import FacekitError

FORMAT_VERSION = 2
RECOGNITION = "recognition"
DETECTION = "detection"
MAX_INPUT_SIDE = 4096
MAX_MODEL_BYTES = 2**31 - 1  # Protobuf's own limit.


@dataclass(frozen=True)
class ModelCard:
    name: str
    task: str = RECOGNITION
    # How a detector's outputs are decoded.
    family: str | None = None
    # Height and width. Detectors take any size.
    input_size: tuple[int, int] | None = (112, 112)
    colour: str = "RGB"
    # The model takes (pixel - mean) / std. Three numbers are one for each channel, in the order of `colour`.
    mean: float | tuple[float, ...] = 127.5
    std: float | tuple[float, ...] = 127.5
    alignment: str | None = "five_point"
    quantised: bool = False
    calibration: Calibration | None = None
    # What the makers of this very model accept at. It comes with no false-accept rate.
    published_threshold: float | None = None
    # From which score a detector reports a face. None: what is usual for its family.
    min_score: float | None = None
    licence: str = "unknown"
    training_data: str = "unknown"
    parent: str | None = None
    # The fingerprints of other files that give the same embeddings, such as the source of an exact rewrite.
    lineage: tuple[str, ...] = ()
    # The models that it was made from, and whose galleries it can search.
    bridges: tuple[Bridge, ...] = ()
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if self.task not in (RECOGNITION, DETECTION):
            raise ValueError(f"unknown task {self.task!r}")
        if self.colour not in ("RGB", "BGR"):
            raise ValueError(f"unknown colour order {self.colour!r}")
        if not all(len(x) == 3 for x in (self.mean, self.std) if isinstance(x, tuple)):
            raise ValueError("mean and std must each be one number or three")
        if not (np.isfinite(self.scaling).all() and (self.scaling[1] > 0).all()):
            raise ValueError("mean and std must be finite, and std above 0")
        if not all(value is None or 0 < value < 1 for value in (self.published_threshold, self.min_score)):
            raise ValueError("the published threshold or the least score is out of range")
        texts = (self.name, self.licence, self.training_data, self.parent or "", *self.lineage)
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("a name, a licence, a fingerprint or the training data is not text")
        if self.task == RECOGNITION:
            height, width = self.crop_size
            if not all(isinstance(side, int) and 0 < side <= MAX_INPUT_SIDE for side in (height, width)):
                raise ValueError(f"input size {self.input_size} is out of range")
            if self.alignment != "five_point":
                raise ValueError(f"unknown alignment {self.alignment!r}")

    @property
    def crop_size(self) -> tuple[int, int]:
        if self.input_size is None:
            raise ValueError("a recogniser needs an input size")
        return self.input_size

    @property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the std of each channel."""
        return np.zeros(3, np.float32) + np.array(self.mean, np.float32), np.zeros(3, np.float32) + np.array(
            self.std, np.float32
        )

    def child(self, name: str) -> "ModelCard":
        """The terms and training data carry over to changed weights. Thresholds do not."""
        return replace(
            self,
            name=name,
            parent=self.name,
            calibration=None,
            published_threshold=None,
            min_score=None,
            lineage=(),
            bridges=(),
        )

    def lack_of_calibration(self, source: str) -> str:
        lack = "no threshold" + " for a known false-accept rate" * bool(self.published_threshold)
        out = "" if os.path.isfile(source) else " --out FILE.onnx"
        return f"{source}: has {lack}; measure one with `facekit calibrate --model {source} --images DIR{out}`"

    def require_threshold(self, source: str) -> float:
        if self.calibration:
            return self.calibration.threshold
        if self.published_threshold:
            return self.published_threshold
        raise FacekitError(self.lack_of_calibration(source))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str, source: object) -> "ModelCard":
        try:
            values: dict[str, Any] = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise FacekitError(f"{source}: its card has format version {values['format_version']}; upgrade facekit")
            # Version 2 only added fields, whose defaults are right for version 1.
            values = {key: tuple(x) if isinstance(x, list) else x for key, x in values.items()}
            values["format_version"] = FORMAT_VERSION
            if values["calibration"] is not None:
                values["calibration"] = Calibration.from_json(values["calibration"])
            values["bridges"] = tuple(map(Bridge.from_json, values.get("bridges", ())))
            return cls(**values)
        except (ValueError, OverflowError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise FacekitError(f"{source}: its card is damaged: {error}") from error
