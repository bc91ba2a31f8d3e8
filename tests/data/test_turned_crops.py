import numpy as np
import pytest

from facekit.data.turned_crops import TurnedCrops


@pytest.mark.parametrize(("lopsided", "least", "most"), [(0, 0, 0), (1, 0.03, 0.08), (15, 0.37, 0.48)])
def test_turned_faces_are_drawn_more_often_but_a_lone_one_takes_nothing_over(lopsided, least, most):
    random = np.random.default_rng(0)
    halves = random.integers(256, size=(100, 14, 7, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    crops = np.concatenate([halves, halves[:, :, ::-1]], 2)
    crops[:lopsided, :, 28:] = 128
    dataset = TurnedCrops(list(crops), (56, 56), "none")
    drawn = np.array([dataset[int(index), seed][1] for seed, index in enumerate(random.integers(100, size=2000))])
    assert least <= (drawn < lopsided).mean() <= most and len(set(drawn)) == 100
