"""One Pipeline's memory and time over photos of many sizes, with the default models. Linux only.

Run it twice: the first run makes the photos and fills facekit's cache.
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np

from facekit import Pipeline


def mixed_sizes(data, folder, count):
    """LFW photos, enlarged to between 200 and 1,000 pixels a side without changing their proportions."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes = np.random.default_rng(0).integers(200, 1000, (count, 2))
    for photo, (width, height) in zip(sorted(data.glob("lfw/photos/*/*")), sizes, strict=False):
        if not (path := folder / f"{width}x{height}.jpg").exists():
            side = max(width, height)
            square = cv2.resize(cv2.imread(photo), (side, side))
            cv2.imwrite(path, square[(side - height) // 2 :, (side - width) // 2 :][:height, :width])
        yield path


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with lfw/; see data/README.md")
    parser.add_argument("work", type=Path, help="a folder for the photos")
    parser.add_argument("--photos", type=int, default=1000)
    parser.add_argument("--runtime")
    options = parser.parse_args()
    photos = list(mixed_sizes(options.data, options.work, options.photos))
    pipeline = Pipeline(runtime=options.runtime)
    pipeline.load()
    start = time.perf_counter()
    faces = sum(len(scan.faces) for scan in pipeline.scan(photos))
    each = 1000 * (time.perf_counter() - start) / len(photos)
    print(f"{len(photos):,} photos, {faces:,} faces: {each:.1f} ms a photo, peak {peak_megabytes():.0f} MB")
