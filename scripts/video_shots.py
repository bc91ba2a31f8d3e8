"""How often a stranger keeps the name of the enrolled person who stood in the same place a moment before.

    python scripts/video_shots.py LFW_PHOTOS MODEL DETECTOR [--shots 60]

Each shot shows a second photo of an enrolled person, a cut or a dissolve, and then a stranger. LFW's faces all lie at
the centre, so the two share a place. Each of the stranger's frames is also judged as a still.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from facekit import FacekitError, Gallery, Pipeline
from facekit.core.image import read_image
from facekit.gallery.events import Events

HELD, RATE = 6, 25


def write_shot(path: Path, before: np.ndarray, after: np.ndarray, blended: int) -> list[np.ndarray]:
    """Returns the stranger's frames, as they decode."""
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), RATE, before.shape[1::-1])
    for share in [0] * HELD + list(np.linspace(0, 1, blended + 2)[1:-1]) + [1] * HELD:
        video.write(cv2.addWeighted(before, 1 - share, after, share, 0)[..., ::-1])
    video.release()
    reader = cv2.VideoCapture(str(path))
    return [reader.read()[1][..., ::-1] for _ in range(2 * HELD + blended)][-HELD:]


def score_shot(gallery: Gallery, path: Path, name: str, stills: list[np.ndarray]) -> dict[str, bool]:
    scans = list(gallery.pipeline.scan(path))
    names = [{match.name for match in gallery.match(scan.faces, scan.embeddings)} for scan in scans]
    finder = Events(gallery)
    events = [event for scan in scans for event in finder.add(scan)] + finder.finish()
    return {
        "the person is named": name in names[0],
        "the stranger keeps the name": any(name in found for found in names[-HELD:]),
        "differs from the stills": names[-HELD:] != [{match.name for _, match in gallery.identify(x)} for x in stills],
        "the person has an event": any(event.match.name == name for event in events),
        "it reaches the stranger": any(x.match.name == name and x.end >= scans[-HELD].time for x in events),
        "an unknown person's event ends the shot": any(not x.match.name and x.end == scans[-1].time for x in events),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("photos", "model", "detector"):
        parser.add_argument(argument)
    parser.add_argument("--shots", type=int, default=60)
    options = parser.parse_args()
    people = [sorted(folder.iterdir()) for folder in sorted(Path(options.photos).iterdir())]
    strangers = [photos[0] for photos in people if len(photos) == 1]
    pipeline = Pipeline(options.model, options.detector)
    with tempfile.TemporaryDirectory() as folder, Gallery(Path(folder, "people.db"), pipeline) as gallery:
        enrolled = {}
        for first, second, *_ in (photos for photos in people if len(photos) > 1):
            try:
                gallery.enroll(first.parent.name, first)
            except FacekitError:
                continue
            enrolled[first.parent.name] = second
            if len(enrolled) == options.shots:
                break
        for label, blended in (("Cut", 0), ("Dissolve of 10 frames", 10)):
            counts: Counter[str] = Counter()
            for (name, photo), stranger in zip(enrolled.items(), strangers, strict=False):
                stills = write_shot(path := Path(folder, "shot.mp4"), read_image(photo), read_image(stranger), blended)
                counts.update({key: int(x) for key, x in score_shot(gallery, path, name, stills).items()})
            print(f"{label}, {len(enrolled)} shots:", *(f"{count:4} {key}" for key, count in counts.items()), sep="\n")


if __name__ == "__main__":
    main()
