"""Writes WIDER FACE's labels for just the photos that a folder has: python scripts/wider.py LABELS IMAGES OUT.txt"""

import os
import sys
from pathlib import Path

import numpy as np

from facekit.core.scenes import overlaps, read_scenes, sides


def hits(found, truth):
    """How many true boxes a detection overlaps by at least a half."""
    if not len(found) or not len(truth):
        return 0
    # Plain areas: `overlaps` counts the pixels of both edges.
    overlap = overlaps(*(np.asarray(boxes) - [0, 0, 1, 1] for boxes in (found, truth)))
    return len(set(overlap.argmax(1)[overlap.max(1) >= 0.5]))


if __name__ == "__main__":
    labels, images, out = sys.argv[1:]
    lines = []
    for scene in filter(lambda scene: os.path.exists(scene.path), read_scenes(labels, images)):
        lines += [os.path.relpath(scene.path, images), str(len(scene.boxes))]
        for box, counts in zip(scene.boxes, scene.counts, strict=True):
            lines.append("{:g} {:g} {:g} {:g} 0 0 0 {:d} 0 0".format(*box[:2], *sides(box), not counts))
    Path(out).write_text("\n".join(lines) + "\n")
