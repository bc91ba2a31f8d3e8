import numpy as np
import pytest
from skimage import filters, transform

from facekit.core.alignment import TEMPLATE, align, similarity_transform
from facekit.core.image import LazyPhoto


@pytest.mark.parametrize("seed", range(20))
def test_transform_agrees_with_scikit_image(seed):
    # Random points include mirrored ones, which must not be reflected.
    points = np.random.default_rng(seed).uniform(0, 500, (5, 2))
    expected = transform.SimilarityTransform.from_estimate(points, TEMPLATE).params[:2]
    assert similarity_transform(points, TEMPLATE) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("zoom", [0.7, 1.5, 6])
def test_crop_agrees_with_scikit_image(zoom):
    noise = filters.gaussian(np.random.default_rng(0).normal(size=(800, 800, 3)), 4 * zoom, channel_axis=2)
    pixels = (128 + 40 * noise / noise.std()).clip(0, 255).astype(np.uint8)
    placement = transform.SimilarityTransform(scale=zoom, rotation=0.1, translation=(80, 20))
    expected = transform.warp(pixels, placement, output_shape=(112, 112), order=1, preserve_range=True)
    assert np.abs(align(LazyPhoto(pixels), placement(TEMPLATE), (112, 112)) - expected).mean() < 1


def test_a_large_face_does_not_alias():
    noise = np.random.default_rng(0).integers(0, 256, (1400, 1400, 3), np.uint8)
    assert align(LazyPhoto(noise), TEMPLATE * 12, (112, 112))[10:-10, 10:-10].std() < 15
