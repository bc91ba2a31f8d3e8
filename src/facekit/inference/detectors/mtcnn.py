"""MTCNN: a proposal net over an image pyramid, then two nets that judge and adjust each proposal."""

import numpy as np

from facekit.core.image import LazyPhoto, resize
from facekit.inference.detectors.base import NO_ROWS, SCORE, XS, YS, suppress
from facekit.inference.detectors.upright import UprightDetector
from facekit.runtime.engine import Compute, Engine
from facekit.runtime.model_file import ModelFile

# The file holds three separate graphs. Each is named after its input, and its outputs start with that name.
STAGES = {"propose": None, "refine": (24, 24), "output": (48, 48)}
WINDOW, WINDOW_STRIDE = 12, 2
SMALLEST_FACE = 20
PYRAMID_STEP = 0.709
PROPOSAL_SCORE, REFINED_SCORE = 0.6, 0.7
# Photos are shrunk to this long side first; the cascade's cost grows with every pixel.
LONGEST_SIDE, QUICK_SIDE = 1600, 640


class Mtcnn(UprightDetector):
    default_score, overlap = 0.9, 0.3

    def __init__(self, model: ModelFile, compute: Compute, min_score: float | None, quick: bool) -> None:
        super().__init__(model, compute, min_score, quick)
        # Every pyramid level is a new shape, which costs OpenVINO more than these tiny nets take to run.
        compute = Compute(compute.threads, compute.runtime or "onnxruntime", "fp32")
        self.engines = {name: Engine(model.part(name, size), compute) for name, size in STAGES.items()}

    def rows(self, photo: LazyPhoto) -> np.ndarray:
        scale = min(1, (QUICK_SIDE if self.quick else LONGEST_SIDE) / max(photo.width, photo.height))
        width, height = (max(1, round(side * scale)) for side in (photo.width, photo.height))
        pixels = resize(photo.pixels(scale)[0], width, height)
        rows = _squared(suppress(self._propose(pixels), 0.7))
        rows = _squared(suppress(self._judge("refine", pixels, rows, REFINED_SCORE), 0.7))
        rows = suppress(self._judge("output", pixels, rows, self.min_score), self.overlap)
        rows[:, XS] *= photo.width / width
        rows[:, YS] *= photo.height / height
        return rows

    def examine(self, patches: list[np.ndarray], face_size: int) -> list[np.ndarray]:
        side, half = len(patches[0]), 0.58 * face_size
        rows = np.zeros((len(patches), 15), np.float32)
        rows[:, :4] = side / 2 + np.array([-half, -half, half, half])
        tops = side * np.arange(len(patches))[:, None]
        rows[:, [1, 3]] += tops
        rows = self._judge("output", np.concatenate(patches), rows, 0)
        rows[:, YS] -= tops
        return list(rows[:, None])

    def _propose(self, pixels: np.ndarray) -> np.ndarray:
        levels, scale = [NO_ROWS], WINDOW / SMALLEST_FACE
        height, width = pixels.shape[:2]
        while min(height, width) * scale >= WINDOW:
            level = resize(pixels, round(width * scale), round(height * scale))
            shifts, scores = self.engines["propose"].run(level[None])
            ys, xs = (scores[0, 1] >= PROPOSAL_SCORE).nonzero()
            rows = np.zeros((len(ys), 15), np.float32)
            corners = WINDOW_STRIDE * np.stack([xs, ys, xs, ys], 1) + [0, 0, WINDOW, WINDOW]
            rows[:, :4], rows[:, SCORE] = (
                (corners + WINDOW * shifts[0][:, ys, xs].T) / scale,
                scores[0, 1, ys, xs],
            )
            levels.append(suppress(rows, 0.5))
            scale *= PYRAMID_STEP
        return np.concatenate(levels)

    def _judge(self, stage: str, pixels: np.ndarray, rows: np.ndarray, least: float) -> np.ndarray:
        rows[:, :4] = rows[:, :4].round().clip(0, pixels.shape[1::-1] * 2)
        rows = rows[(rows[:, 2:4] > rows[:, :2]).all(1)]
        if not len(rows):
            return rows
        engine = self.engines[stage]
        side = engine.model.card.crop_size[0]
        crops = [resize(pixels[y1:y2, x1:x2], side, side) for x1, y1, x2, y2 in rows[:, :4].astype(int)]
        shifts, *points, scores = engine.run(np.stack(crops))
        extent = rows[:, 2:4] - rows[:, :2]
        if points:
            # All five x come first, as shares of the crop.
            landmarks = points[0].reshape(-1, 2, 5).transpose(0, 2, 1) * extent[:, None] + rows[:, None, :2]
            rows[:, 5:] = landmarks.reshape(-1, 10)
        rows[:, :4] += shifts * np.tile(extent, 2)
        rows[:, SCORE] = scores[:, 1]
        return rows[rows[:, SCORE] >= least]


def _squared(rows: np.ndarray) -> np.ndarray:
    centres, halves = (rows[:, :2] + rows[:, 2:4]) / 2, (rows[:, 2:4] - rows[:, :2]).max(1, keepdims=True) / 2
    rows[:, :4] = np.concatenate([centres - halves, centres + halves], 1)
    return rows
