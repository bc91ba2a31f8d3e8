from dataclasses import dataclass
from typing import Any

from facekit.core.calibration import one_in
from facekit.core.face import Face


@dataclass(frozen=True)
class Verification:
    """The answer to whether two photos show one person. It is true only for a match."""

    same: bool
    similarity: float
    # For these two faces: the model's own, or higher if both are poor or lie in a crowded part of its space.
    threshold: float
    # The face used in each photo. None for an aligned crop.
    faces: tuple[Face | None, ...]
    # The false-accept rate that the threshold was calibrated for. None for a published threshold or the caller's own.
    far: float | None = None
    qualities: tuple[float | None, ...] = (None, None)

    def __str__(self) -> str:
        verdict = "same person" if self.same else "different people"
        rate = f"accepts about {one_in(self.far)} strangers" if self.far else "has no known false-accept rate"
        return f"{verdict} (similarity {self.similarity:.3f}, threshold {self.threshold:.3f}, which {rate})"

    def to_json(self) -> dict[str, Any]:
        return {
            "same": self.same,
            "similarity": self.similarity,
            "threshold": self.threshold,
            "far": self.far,
            "qualities": [quality and round(quality, 3) for quality in self.qualities],
            "faces": [face and face.to_json() for face in self.faces],
        }

    def __bool__(self) -> bool:
        # Otherwise `if pipeline.verify(a, b):` would let everyone in.
        return self.same
