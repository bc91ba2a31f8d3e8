"""Augmentation presets for aligned crops."""

import random
from collections.abc import Callable

import albumentations as A
import cv2
import numpy as np

from facekit.core.errors import check_choice
from facekit.data.turning import Turn


def _low_resolution(least: float, most: float, p: float) -> A.BasicTransform:
    return A.Downscale(
        (least, most), interpolation_pair={"downscale": cv2.INTER_AREA, "upscale": cv2.INTER_LINEAR}, p=p
    )


def _blur(p: float) -> list[A.BasicTransform]:
    return [A.GaussianBlur(sigma_limit=(0.7, 3.0), p=p), A.MotionBlur((5, 13), p=p / 2)]


def _occlusion(p: float) -> A.BasicTransform:
    return A.CoarseDropout((1, 2), (0.15, 0.4), (0.2, 0.6), fill="random_uniform", p=p)


def _standard() -> list[A.BasicTransform]:
    return [
        A.HorizontalFlip(),
        A.Affine(scale=(0.94, 1.06), translate_percent=(-0.04, 0.04), rotate=(-6, 6), keep_ratio=True, p=0.7),
        A.RandomBrightnessContrast(0.25, 0.25, p=0.7),
        _low_resolution(0.35, 0.8, p=0.2),
    ]


def _recovery() -> list[A.BasicTransform]:
    """The parent labels whatever it is shown, so these may go where no photo went: turned heads above all."""
    return [
        A.HorizontalFlip(),
        Turn((15, 72), p=0.3),
        A.HorizontalFlip(),
        A.Affine(
            scale={"x": (0.88, 1.12), "y": (0.94, 1.06)},
            translate_percent=(-0.03, 0.03),
            rotate=(-5, 5),
            shear={"x": (-6, 6), "y": (-6, 6)},
            p=0.5,
        ),
        A.RandomBrightnessContrast(0.15, 0.2, p=0.3),
        _low_resolution(0.35, 0.8, p=0.25),
        A.ToGray(p=0.03),
    ]


PRESETS: dict[str, Callable[[], list[A.BasicTransform]]] = {
    "none": list,
    "flip": lambda: [A.HorizontalFlip()],
    "standard": _standard,
    "low_resolution": lambda: [A.HorizontalFlip(), _low_resolution(0.12, 0.5, p=0.6)],
    "blur": lambda: [A.HorizontalFlip(), *_blur(p=0.4)],
    "occlusion": lambda: [A.HorizontalFlip(), _occlusion(p=0.5)],
    "robust": lambda: [*_standard()[:-1], _occlusion(p=0.2), *_blur(p=0.1), _low_resolution(0.12, 0.8, p=0.3)],
    "recovery": _recovery,
}


def augmentation(preset: str) -> A.Compose:
    check_choice("augment", preset, tuple(PRESETS))
    return A.Compose([*PRESETS[preset]()])


def seeded(transform: A.Compose, seed: int) -> A.Compose:
    """albumentations keeps a random state of its own, which every worker would replay in every epoch."""
    transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
    return transform
