"""facekit's IJB figures against InsightFace's script, on a set in that layout made from LFW; and the time at full size.

python scripts/ijb_check.py INSIGHTFACE_CHECKOUT LFW_PHOTOS RECOGNISER.onnx DETECTOR.onnx NEW_FOLDER

Their recognition/arcface_torch/onnx_ijbc.py runs from the checkout, and needs pandas. It aligns, embeds, pools and
scores by itself. Only what it imports for a base class, to open a model and to print its table is supplied here.
"""

import itertools
import runpy
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch.utils.data

from facekit import Pipeline
from facekit.core.image import LazyPhoto, encode_image, read_image, resize
from facekit.evaluation.degrading import degraded, shrunk
from facekit.evaluation.ijb import FARS, evaluate_ijb, nearest_tar, pair_scores
from facekit.evaluation.ijb_layout import LANDMARKS, MEMBERS, PAIRS, read_ijb, read_template_pairs
from facekit.evaluation.metrics import Scores
from facekit.inference.prominence import most_prominent

# For each person. LFW then gives the three million pairs that FAR 1e-6 takes, and so many of one person that each
# is under 0.01 points of TAR, as in IJB.
LEAST_TEMPLATES, MOST_TEMPLATES = 7, 13
# IJB-C's.
GALLERY, PROBES, PAIRS_AT_FULL_SIZE = 3531, 19593, 15_658_489


def make_set(photos, pipeline, folder):
    """Stills and short, poor "videos", some of them small and some large."""
    random, members, landmarks = np.random.default_rng(0), [], []
    (folder / "loose_crop").mkdir(parents=True)
    (folder / "meta").mkdir()
    people = [files for x in sorted(photos.iterdir()) if len(files := sorted(x.glob("*.jpg"))) >= LEAST_TEMPLATES]
    for person, files in enumerate(people):
        for medium, file in enumerate(files[: MOST_TEMPLATES + 4]):
            pixels, frames = read_image(file), random.choice([1] * 8 + [2, 3])
            faces = pipeline.detect(pixels)
            face = most_prominent(faces, LazyPhoto(pixels))
            for _ in range(frames):
                name, zoom = f"{len(members) + 1}.jpg", random.choice([0.3, 0.5, 1, 2.5])
                frame = pixels if frames == 1 else degraded(shrunk(pixels, 0.4), 7 * len(members) + 2)
                side = round(zoom * len(pixels))
                (folder / "loose_crop" / name).write_bytes(encode_image(resize(frame, side, side), name))
                points = zoom * (np.ravel(face.landmarks) + random.normal(0, 1, 10))
                members.append(f"{name} {100 * person + medium % MOST_TEMPLATES} {100 * person + medium}\n")
                landmarks.append(f"{name} {' '.join(f'{x:.3f}' for x in points)} {face.score / frames:.3f}\n")
    templates = sorted({int(line.split()[1]) for line in members})
    pairs = (f"{a} {b} {int(a // 100 == b // 100)}\n" for a, b in itertools.combinations(templates, 2))
    for end, lines in ((MEMBERS, members), (LANDMARKS, landmarks), (PAIRS, pairs)):
        (folder / f"meta/ijbc{end}").write_text("".join(lines))


def theirs(checkout, model, folder):
    """Their table's row, in percent, and their score for each pair."""
    options, rows = onnxruntime.SessionOptions(), []
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.content, options)
    opened = SimpleNamespace(
        check=lambda: None,
        session=session,
        input_name=session.get_inputs()[0].name,
        output_names=None,
        feat_dim=Pipeline(model).embedder.dimension,
        input_mean=model.card.mean,
        input_std=model.card.std,
    )
    sys.modules["onnx_helper"] = SimpleNamespace(ArcFaceORT=lambda model_path: opened)
    sys.modules["mxnet"] = SimpleNamespace(gluon=SimpleNamespace(data=SimpleNamespace(Dataset=object)))
    sys.modules["prettytable"] = SimpleNamespace(PrettyTable=lambda _: SimpleNamespace(add_row=rows.append))
    # NumPy has since dropped this name.
    np.int = int
    loader = torch.utils.data.DataLoader
    torch.utils.data.DataLoader = lambda *x, **y: loader(*x, **y | {"num_workers": 0})
    script = runpy.run_path(str(checkout / "recognition/arcface_torch/onnx_ijbc.py"))
    script["main"](SimpleNamespace(target="IJBC", image_path=str(folder), model_root=str(folder)))
    return list(map(float, rows[0][1:])), np.load(folder / "IJBC_result/IJBC.npy")


def time_at_full_size(file):
    random = np.random.default_rng(0)
    numbers = np.sort(random.choice(190_000, GALLERY + PROBES, replace=False))
    with file.open("w") as out:
        for row, partners in enumerate(np.array_split(random.integers(PROBES, size=PAIRS_AT_FULL_SIZE), GALLERY)):
            start = f"{numbers[row]} "
            out.writelines(f"{start}{x} {int(x % 800 == 0)}\n" for x in numbers[GALLERY + partners].tolist())
    embeddings = random.standard_normal((len(numbers), 512), np.float32)
    start = time.perf_counter()
    pairs, same = read_template_pairs(file, numbers)
    read = time.perf_counter() - start
    list(map(partial(nearest_tar, Scores.of_pairs(pair_scores(embeddings, pairs), same)), FARS))
    print(f"{len(pairs):,} pairs: {time.perf_counter() - start:.1f} s, of which {read:.1f} s to read them")
    file.unlink()


def main(checkout, photos, recogniser, detector, folder):
    pipeline = Pipeline(recogniser, detector, threads=1, precision="fp32")
    if not folder.exists():
        make_set(photos, pipeline, folder)
    time_at_full_size(folder / "full-size.txt")
    result = evaluate_ijb(pipeline, read_ijb(folder))
    tars, scores = theirs(checkout, pipeline.embedder.model, folder)
    print(
        f"{len(result.protocol.photos):,} photos, {len(scores):,} pairs, {len(result.scores.genuine):,} of one person"
    )
    print(
        f"Scores differ by at most {np.abs(pair_scores(result.embeddings, result.protocol.pairs) - scores).max():.1e}"
    )
    for (far, ours), their in zip(result.tar_at_far.items(), tars, strict=True):
        print(f"TAR at FAR {far}: facekit {100 * ours:.3f}, InsightFace {their:.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
