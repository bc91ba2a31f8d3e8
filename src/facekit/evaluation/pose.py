"""How far a face is turned from the camera, told without a model."""

import cv2
import numpy as np

from facekit.core.image import resize

# The asymmetry of a head that is turned by 30 degrees or so. A frontal face has about 0.25.
TURNED = 0.8
# The same head's `nose_offset`.
TURNED_NOSE = 0.25
_SIDE = 56


def asymmetry(crop: np.ndarray) -> float:
    """1 less the correlation between the edges of an aligned face and those of its mirror image.

    Edges count by their direction and their strength among their neighbours, so light from one side matters little.
    """
    height, width = crop.shape[:2]
    margin = max(0, width - height) // 2
    grey = resize(cv2.cvtColor(crop[:, margin : width - margin], cv2.COLOR_RGB2GRAY), _SIDE, _SIDE)
    across, down = cv2.Sobel(grey, cv2.CV_32F, 1, 0), cv2.Sobel(grey, cv2.CV_32F, 0, 1)
    strength = np.hypot(across, down) + 1e-3
    # With its angle doubled, an edge from dark to light equals one from light to dark.
    edges = np.dstack([strength, (across**2 - down**2) / strength, 2 * across * down / strength])
    edges /= cv2.GaussianBlur(strength, (0, 0), 3)[..., None] + 15
    face = cv2.GaussianBlur(edges, (0, 0), 1.5)[20:52, 12:44]
    face = face - face.mean((0, 1))
    mirrored = face[:, ::-1] * np.array([1, 1, -1], np.float32)
    return float(1 - np.vdot(face, mirrored) / energy) if (energy := np.vdot(face, face)) > 1e-3 else 0.0


def nose_offset(landmarks: np.ndarray) -> np.ndarray:
    """For rows of five x, y: how far the nose is from the line between eyes and mouth, as a share of its length."""
    points = landmarks.reshape(-1, 5, 2) @ np.array([1, 1j])
    eyes, mouth = points[:, :2].mean(1), points[:, 3:].mean(1)
    return np.abs(((points[:, 2] - eyes) / (mouth - eyes + 1e-9)).imag)
