import cv2
import numpy as np

from facekit.core.face import Face

GREEN, RED = (0, 220, 90), (255, 70, 70)


def draw_faces(pixels: np.ndarray, faces: list[Face]) -> np.ndarray:
    picture = pixels.copy()
    for face in faces:
        x1, y1, x2, y2 = map(round, face.box)
        line = max(1, round(min(face.size / 20, max(picture.shape) / 400)))
        cv2.rectangle(picture, (x1, y1), (x2, y2), GREEN, line)
        if face.size >= 32:
            cv2.putText(
                picture,
                f"{face.score:.2f}",
                (x1, y1 - 3 * line),
                cv2.FONT_HERSHEY_SIMPLEX,
                0.2 + line / 4,
                GREEN,
                line,
            )
            for x, y in face.landmarks:
                cv2.circle(picture, (round(x), round(y)), line + 1, RED, cv2.FILLED)
    return picture
