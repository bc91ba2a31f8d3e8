import numpy as np

from facekit.inference.detectors.base import NO_ROWS
from facekit.inference.detectors.single_shot import STRIDES, SingleShot, cells


class YuNet(SingleShot):
    """Outputs are class, objectness, box and landmarks, each at three strides, with one prediction a cell."""

    default_score, hint_score, overlap = 0.7, 0.15, 0.3
    tilt_gain = 1.8

    def decode(self, outputs: list[np.ndarray], width: int, least: float) -> np.ndarray:
        levels = [NO_ROWS]
        for level, stride in enumerate(STRIDES):
            classes, objectness, boxes, points = (output[0] for output in outputs[level::3])
            squared = (classes * objectness)[:, 0]
            if len(chosen := (squared >= least * least).nonzero()[0]):
                corners, boxes = cells(chosen, width // stride), boxes[chosen]
                centres, halves = corners + boxes[:, :2], np.exp(boxes[:, 2:]) / 2
                landmarks = (points[chosen].reshape(-1, 5, 2) + corners[:, None]).reshape(-1, 10)
                scores = np.sqrt(squared[chosen, None]) / stride
                levels.append(stride * np.concatenate([centres - halves, centres + halves, scores, landmarks], 1))
        return np.concatenate(levels)
