import cv2
import numpy as np
import pytest

from facekit.core.alignment import template
from facekit.data.turning import Turn


@pytest.mark.parametrize("size", [(112, 112), (112, 96), (160, 160)])
def test_a_turn_brings_the_eyes_together_and_puts_the_nose_past_the_near_one(size):
    crop, points = np.zeros((*size, 3), np.uint8), template(size)
    for channel, point in enumerate(points[:3]):
        cv2.circle(crop, point.round().astype(int), 3, np.eye(3)[channel] * 255, cv2.FILLED)

    def columns(degrees):
        weights = Turn((degrees, degrees + 1), p=1)(image=crop)["image"].sum(0)
        return np.arange(size[1]) @ weights / weights.sum(0)

    assert columns(0) == pytest.approx(points[:3, 0], abs=1)
    near, far, nose = columns(36)
    assert far - near < 0.95 * (points[1, 0] - points[0, 0]) and nose - near > 0.75 * (far - near)
