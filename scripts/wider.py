"""WIDER FACE's box lists, and recall against them."""

from pathlib import Path

import numpy as np


def read_boxes(labels):
    """By picture, the x1, y1, x2, y2 of each valid face."""
    lines, boxes = iter(Path(labels).read_text().splitlines()), {}
    for name in lines:
        count = int(next(lines))
        # A picture with no faces still has one row of zeros.
        rows = np.array([next(lines).split() for _ in range(max(count, 1))], float)[:count]
        rows = rows[rows[:, 7] == 0, :4]
        boxes[name] = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:]])
    return boxes


def hits(found, truth):
    """How many true boxes a detection overlaps by at least a half."""
    if not len(found) or not len(truth):
        return 0
    a, b = np.asarray(found)[:, None], truth[None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(2)
    overlap = shared / ((a[..., 2:] - a[..., :2]).prod(2) + (b[..., 2:] - b[..., :2]).prod(2) - shared)
    return len(set(overlap.argmax(1)[overlap.max(1) >= 0.5]))
