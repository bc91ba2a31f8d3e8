"""Augmentation presets for aligned crops."""

from collections.abc import Callable

import albumentations as A
import cv2

from facekit.core.errors import check_choice


def _standard() -> list[A.BasicTransform]:
    return [
        A.HorizontalFlip(),
        A.Affine(scale=(0.94, 1.06), translate_percent=(-0.04, 0.04), rotate=(-6, 6), keep_ratio=True, p=0.7),
        A.RandomBrightnessContrast(0.25, 0.25, p=0.7),
        A.Downscale((0.35, 0.8), interpolation_pair={"downscale": cv2.INTER_AREA, "upscale": cv2.INTER_LINEAR}, p=0.2),
    ]


def _recovery() -> list[A.BasicTransform]:
    """The parent labels whatever it is shown, so these may go where no photo went: turned heads above all."""
    return [
        A.HorizontalFlip(),
        A.Affine(
            scale={"x": (0.88, 1.12), "y": (0.94, 1.06)},
            translate_percent=(-0.03, 0.03),
            rotate=(-5, 5),
            shear={"x": (-6, 6), "y": (-6, 6)},
            p=0.5,
        ),
        A.RandomBrightnessContrast(0.15, 0.2, p=0.3),
        A.Downscale((0.35, 0.8), interpolation_pair={"downscale": cv2.INTER_AREA, "upscale": cv2.INTER_LINEAR}, p=0.25),
        A.ToGray(p=0.03),
    ]


PRESETS: dict[str, Callable[[], list[A.BasicTransform]]] = {
    "none": list,
    "flip": lambda: [A.HorizontalFlip()],
    "standard": _standard,
    "recovery": _recovery,
}


def augmentation(preset: str) -> A.Compose:
    check_choice("augment", preset, tuple(PRESETS))
    return A.Compose([*PRESETS[preset]()])
