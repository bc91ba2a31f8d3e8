import numpy as np

from facekit.inference.detectors.base import NO_ROWS
from facekit.inference.detectors.single_shot import STRIDES, SingleShot, cells

ANCHORS = 2


class Scrfd(SingleShot):
    """Outputs are scores, distances to the box's edges and landmarks, each at three strides."""

    default_score, hint_score, overlap = 0.5, 0.15, 0.4

    def decode(self, outputs: list[np.ndarray], width: int, least: float) -> np.ndarray:
        levels = [NO_ROWS]
        for level, stride in enumerate(STRIDES):
            scores, distances, points = (output.reshape(-1, output.shape[-1]) for output in outputs[level::3])
            if len(chosen := (scores[:, 0] >= least).nonzero()[0]):
                centres = cells(chosen // ANCHORS, width // stride)
                boxes = np.concatenate([centres - distances[chosen, :2], centres + distances[chosen, 2:]], 1)
                landmarks = points[chosen] + np.tile(centres, 5)
                levels.append(np.concatenate([stride * boxes, scores[chosen], stride * landmarks], 1))
        return np.concatenate(levels)
