"""What `dynamic_mask` does to accuracy on unseen people, clean and degraded, against dense training."""

import argparse
from pathlib import Path

import cv2
import numpy as np

from facekit import Pipeline
from facekit.core.image import read_image
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import Evaluation
from facekit.jobs import train
from facekit.jobs.configuration import compose

RECIPE = [
    "backbone.width=0.5",
    "backbone.input_size=[64,64]",
    "head.scale=32",
    "head.margin.margin=0.3",
    "optimizer.lr=0.004",
    "trainer.max_epochs=8",
    "data.holdout=0.02",
]


def occlude(crop, random):
    y, x = random.integers(20, 65, 2)
    return cv2.rectangle(crop.copy(), (x, y), (x + 31, y + 31), (0, 0, 0), cv2.FILLED)


CONDITIONS = {
    "Clean": lambda crop, _: crop,
    "Blur": lambda crop, _: cv2.GaussianBlur(crop, (0, 0), 3),
    "Noise": lambda crop, random: (crop + random.normal(0, 25, crop.shape)).clip(0, 255).astype(np.uint8),
    "Occlusion": occlude,
}


def accuracies(model, protocol):
    embedder, results = Pipeline(model, precision="fp32").embedder, []
    for degrade in CONDITIONS.values():
        random = np.random.default_rng(0)
        crops = [degrade(read_image(file), random) for file in protocol.images]
        results.append(100 * Evaluation("", protocol, embedder.embed_all(crops)).accuracy)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="with crops/, train-outside-folds-1-3.txt and pairs-folds-1-3.txt")
    parser.add_argument("out", type=Path, help="finished runs in it are not repeated")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    protocol = read_protocol(options.lfw / "pairs-folds-1-3.txt", options.lfw / "crops")
    print(f"| Training | {' | '.join(CONDITIONS)} |\n" + "|---" * (1 + len(CONDITIONS)) + "|")
    for pruning in ("none", "dynamic_mask"):
        rows = []
        for seed in range(3):
            run = options.out / f"{pruning}-{seed}"
            if not (run / "model.onnx").exists():
                config = compose("train", [*RECIPE, f"pruning={pruning}", f"seed={seed}", *options.overrides])
                config.data.root, config.data.list = (
                    str(options.lfw / "crops"),
                    str(options.lfw / "train-outside-folds-1-3.txt"),
                )
                train.run(config, run)
            rows.append(accuracies(run / "model.onnx", protocol))
        cells = [
            f"{mean:.1f} ± {spread:.1f}" for mean, spread in zip(np.mean(rows, 0), np.std(rows, 0, ddof=1), strict=True)
        ]
        print(f"| {pruning} | {' | '.join(cells)} |", flush=True)
