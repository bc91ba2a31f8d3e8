"""False accepts among spoilt, tiny and young faces, and what the checks cost clean ones.

    python scripts/hard_faces.py SECTION --models sface a.onnx --lfw LFW [--wider IMAGES] [--utk DIR] [--cfp CROPS]
        [--pairs FILE]

The models need thresholds, from other people than these. LFW is a folder of original photos for each person.
"""

import argparse
import functools
import io
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from facekit import FacekitError, Gallery, Pipeline
from facekit.core.folders import find_files
from facekit.core.image import read_image
from facekit.evaluation.degrading import shaken
from facekit.evaluation.deployed import Deployed
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import evaluate

OFFERED = 100
random = np.random.default_rng(0)


def clipped(values):
    return values.clip(0, 255).astype(np.uint8)


def turned(photo, degrees):
    return cv2.warpAffine(photo, cv2.getRotationMatrix2D((125, 125), degrees, 1), (250, 250))


def shrunk(photo, side):
    return cv2.resize(photo, (side, side), interpolation=cv2.INTER_AREA)


def compressed(photo, quality):
    Image.fromarray(photo).save(file := io.BytesIO(), "JPEG", quality=quality)
    return read_image(file.getvalue())


def defocused(photo, radius):
    disc = cv2.circle(np.zeros((2 * radius + 1,) * 2, np.float32), (radius, radius), radius, 1, cv2.FILLED)
    return cv2.filter2D(photo, -1, disc / disc.sum())


SPOILT = {
    "Clean": lambda x: x,
    "Upside down": lambda x: np.rot90(x, 2),
    "Sideways": np.rot90,
    "Blur, sigma 5": lambda x: cv2.GaussianBlur(x, (0, 0), 5),
    "Motion blur, 21 pixels": lambda x: shaken(x, 21, 0),
    "Exposure x3": lambda x: clipped(3.0 * x),
    "Exposure x0.08, with noise": lambda x: clipped(0.08 * x + random.normal(0, 2, x.shape)),
    "Noise, sigma 40": lambda x: clipped(x + random.normal(0, 40, x.shape)),
    "JPEG quality 4": lambda x: compressed(x, 4),
    "Pixelated, 7 pixels": lambda x: cv2.resize(shrunk(x, 36), (250, 250), interpolation=cv2.INTER_NEAREST),
    "Out of focus, radius 6": lambda x: defocused(x, 6),
    "Four levels a colour": lambda x: x // 64 * 64 + 32,
}


class Remembering:
    """One detector for all the recognisers."""

    def __init__(self, detector):
        self.pipeline, self.found = Pipeline(detector=detector, threads=1), {}

    def detect(self, pixels):
        if (key := hash(pixels.tobytes())) not in self.found:
            self.found[key] = self.pipeline.detect(pixels)
        return self.found[key]


def judged(pipeline, photos, aligned=False):
    """Embeddings and qualities, which are 0 wherever `verify` would stop."""
    rows, qualities = np.zeros((len(photos), pipeline.embedder.dimension), np.float32), np.zeros(len(photos))
    for index, (_, found) in enumerate(pipeline.each(lambda x: pipeline.judge_subject(x, aligned), photos)):
        if not isinstance(found, FacekitError):
            qualities[index], rows[index] = found[0].quality, found[1]
    return rows, qualities


def strangers_cell(pipeline, photos, aligned=False):
    """Refused / pairs accepted / strangers named by a gallery to which the first hundred were offered."""
    calibration, (rows, qualities) = pipeline.embedder.model.card.calibration, judged(pipeline, photos, aligned)
    everyone = np.arange(len(photos))
    figures = Deployed(rows, qualities, calibration.threshold, calibration).on_people(everyone, everyone)
    with tempfile.TemporaryDirectory() as folder, Gallery(Path(folder, "gallery"), pipeline) as gallery:
        gallery.enroll_all([(str(x), photos[x]) for x in range(OFFERED) if qualities[x]], aligned=aligned)
        # `identify` takes every face, also where `verify` would not know which is meant.
        probes = [
            x
            for _, x in pipeline.each(
                lambda x: pipeline.embed(x, aligned), photos[OFFERED:] if gallery.people() else []
            )
        ]
        named = sum(any(match.name for match in gallery.match(*x)) for x in probes if not isinstance(x, FacekitError))
    return f"{figures['refused']:.0%} / {figures['false_accept_rate']:.3%} / {named / (len(photos) - OFFERED):.1%}"


def tiny_faces(folder, finder, count):
    """The surroundings of one face under 20 pixels from each scene, so that nobody comes twice."""
    for path in random.permutation(find_files([folder])):
        scene = read_image(path)
        if small := [face for face in finder.pipeline.detect(scene) if face.size < 20]:
            x, y = np.reshape(small[0].box, (2, 2)).mean(0)
            yield cv2.getRectSubPix(scene, (48, 48), (x, y))
            if not (count := count - 1):
                return


def row(label, cell):
    print(f"| {label} | {' | '.join(map(cell, pipelines))} |", flush=True)


def spoilt():
    for kind, spoil in SPOILT.items():
        row(kind, functools.partial(strangers_cell, photos=[np.ascontiguousarray(spoil(x)) for x in portraits()]))
    for label, side in (("Raw photos with `--aligned`", 250), ("The same, resized to 112 pixels", 112)):
        row(label, functools.partial(strangers_cell, photos=[shrunk(x, side) for x in portraits()], aligned=True))
    if options.wider:
        faces = list(tiny_faces(options.wider, finder, options.people))
        row("WIDER faces under 20 pixels", functools.partial(strangers_cell, photos=faces))


def young():
    for label, ages in (("UTKFace, ages 4 to 10", range(4, 11)), ("UTKFace, up to 2", range(3))):
        photos = [x for x in find_files([options.utk]) if int(Path(x).name.split("_")[0]) in ages]
        row(label, functools.partial(strangers_cell, photos=random.permutation(photos)[: options.people].tolist()))


def angles():
    upright = {pipeline: judged(pipeline, portraits()) for pipeline in pipelines}

    def matched(pipeline, degrees):
        (rows, qualities), calibration = upright[pipeline], pipeline.embedder.model.card.calibration
        others = judged(pipeline, [turned(photo, degrees) for photo in portraits()])
        both = Deployed(np.r_[rows, others[0]], np.r_[qualities, others[1]], calibration.threshold, calibration)
        pairs = np.flatnonzero(qualities)[:, None] + [0, len(rows)]
        return f"{1 - both.on_pairs(pairs, np.ones(len(pairs), bool))['false_reject_rate']:.1%}"

    for degrees in (15, 30, 45, 60, 90, 120, 135, 160, 180, 225, 270, 315):
        row(f"{degrees} degrees", functools.partial(matched, degrees=degrees))


def profiles():
    crops = [x for person in sorted(Path(options.cfp).iterdir()) for x in sorted(person.iterdir())[10:]]
    row("CFP profiles refused", lambda pipeline: f"{np.mean(judged(pipeline, crops, aligned=True)[1] == 0):.1%}")


def clean():
    """TAR at FAR 1e-4 over all pairs: from the embeddings alone / with refusals and rises, at that same threshold."""
    protocol = read_protocol(options.pairs, options.lfw)
    labels = np.unique(protocol.people, return_inverse=True)[1]

    def cell(pipeline):
        result = evaluate(pipeline, protocol)
        deployed = Deployed(
            result.embeddings,
            result.qualities,
            result.scores.threshold_at(1e-4),
            pipeline.embedder.model.card.calibration,
        )
        figures = deployed.on_people(np.arange(len(labels)), labels)
        tar, refused = 1 - figures["false_reject_rate"], figures["refused"]
        return f"{result.scores.tar_at(1e-4):.2%} / {tar:.2%}, {refused:.2%} refused"

    row(finder.pipeline.detector.model.card.name, cell)


@functools.cache
def portraits():
    people = [x for x in sorted(Path(options.lfw).iterdir()) if len(list(x.iterdir())) > 1]
    return [read_image(min(person.iterdir())) for person in people[:: len(people) // options.people][: options.people]]


SECTIONS = {function.__name__: function for function in (spoilt, young, angles, profiles, clean)}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("section", choices=SECTIONS)
parser.add_argument("--models", nargs="+", required=True)
parser.add_argument("--people", type=int, default=300)
for name in ("detector", "lfw", "wider", "utk", "cfp", "pairs"):
    parser.add_argument(f"--{name}")
options = parser.parse_args()
finder = Remembering(options.detector)
# Crops are checked by the detector itself, as in the commands.
pipelines = [
    Pipeline(x, options.detector if options.section == "profiles" else finder, threads=1) for x in options.models
]
row("", lambda pipeline: pipeline.embedder.model.card.name)
SECTIONS[options.section]()
