"""Meeting a latency by the stopwatch, since a profile only estimates a cut model's time."""

import logging

import numpy as np

from facekit.pruning.device import Stopwatch
from facekit.pruning.shapes import Shape, Shapes

log = logging.getLogger(__name__)

# Each round times shapes around its aim together: one noisy reading would derail a bisection.
ROUNDS = ((0.92, 1.04), *[(0.97, 1.0, 1.03)] * 4)
# Two timings of one model differ by about this much.
MARGIN = 0.99
# A round with no time above this share of the goal has cut too much.
CLOSE = 0.97


def widest_in_time(shapes: Shapes, goal: float, measure: Stopwatch) -> Shape:
    """The least damaged shape that is measured to meet the goal, or else the fastest that was found."""
    whole, aim = shapes.within(np.inf).share, goal
    timed: list[tuple[Shape, float]] = []
    for number, factors in enumerate(ROUNDS):
        trials = list({shape.share: shape for shape in (shapes.within(aim * x) for x in factors)}.values())
        shares = measure([shapes.model(shape) for shape in trials])
        log.info("Timed %s of the time", ", ".join(f"{share:.1%}" for share in shares))
        timed += zip(trials, shares, strict=True)
        fitting = [shape for shape, share in zip(trials, shares, strict=True) if share <= MARGIN * goal]
        if number and fitting and max(shares) > CLOSE * goal:
            return min(fitting, key=lambda shape: (shape.damage, -shape.share))
        # Along the line from the uncut model through this round's.
        estimated, measured = np.mean([shape.share for shape in trials]), np.mean(shares)
        slope = np.clip((whole - measured) / max(whole - estimated, 0.01), 0.3, 5)
        aim = max(float(estimated + (MARGIN * goal - measured) / slope), 0)
    return min(timed, key=lambda pair: (max(pair[1], goal), pair[0].damage, -pair[0].share))[0]
