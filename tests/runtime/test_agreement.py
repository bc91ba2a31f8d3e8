import numpy as np
import pytest

from facekit.runtime.agreement import agreement
from facekit.runtime.engine import Compute, Engine
from facekit.runtime.model_file import ModelFile
from facekit.runtime.samples import sample_pixels


def test_it_is_the_least_cosine_between_unit_vectors():
    a, b = np.array([[1.0, 0], [0, 1]]), np.array([[1.0, 0], [0.6, 0.8]])
    assert agreement([a, a], [a, b]) == pytest.approx(0.8)
    assert agreement([a, 0 * a], [a, 0 * a]) == 1
    assert all(agreement([a], found) < 0.9 for found in ([a / 2], [a * np.nan], [a[:1]], []))


@pytest.mark.parametrize("family", ["yunet", "scrfd"])
def test_the_sample_excites_every_stride_and_no_output_can_hide(request, family):
    model = ModelFile.open(request.getfixturevalue(family))
    outputs = Engine(model, Compute(1, "onnxruntime", "fp32")).run(sample_pixels(model.card))
    assert min(scores.max() for scores in outputs[:3]) > 0.5
    for silent in range(len(outputs)):
        assert agreement(outputs, [output * (index != silent) for index, output in enumerate(outputs)]) <= 0.5
