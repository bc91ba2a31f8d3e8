"""Training at a large set's scale, on generated data. Linux only.

python scripts/training_scale.py head [--classes 1000000]
python scripts/training_scale.py records [--records 5000000]
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from facekit.core.image import encode_image
from facekit.data.dataset import CropDataset
from facekit.data.loaders import Loading
from facekit.data.photo_set import PhotoSet
from facekit.data.recordio import MAGIC
from facekit.models.fast_cpu import keep_freed_memory
from facekit.models.heads.arcface import ArcFace
from facekit.models.heads.margin_head import MarginHead
from facekit.optim.sampled_rows import SampledRows

BATCH, EMBEDDING, PHOTOS_EACH = 128, 512, 50


def head_step(classes, rate):
    """Seconds for the head's forward pass, backward pass and SGD step, and the peak memory in GB."""
    keep_freed_memory()
    head = MarginHead(ArcFace(), classes, EMBEDDING, sample_rate=rate)
    optimizer, times = torch.optim.SGD(head.parameters(), 0.1, 0.9, weight_decay=5e-4, fused=True), []
    for _ in range(5):
        start = time.perf_counter()
        optimizer.zero_grad()
        head(torch.randn(BATCH, EMBEDDING, requires_grad=True), torch.randint(classes, (BATCH,))).backward()
        sampled = SampledRows(optimizer, head.centres) if rate < 1 else None
        optimizer.step()
        if sampled:
            sampled.put_back()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def write_records(folder, count):
    """InsightFace's layout. Every photo is the same tiny picture."""
    picture = encode_image(np.zeros((8, 8, 3), np.uint8), "x.png")
    picture = np.frombuffer(picture + bytes(-len(picture) % 4), "<u4")

    def frames(labels, payloads):
        words = np.zeros((len(labels), 8 + payloads.shape[1]), "<u4")
        words[:, 0], words[:, 1], words[:, 8:] = MAGIC, 4 * (words.shape[1] - 2), payloads
        words[:, 2], words[:, 3] = 2 * (payloads.shape[1] == 2), labels.astype("<f4").view("<u4")
        return words

    starts = np.arange(1, count + 1, PHOTOS_EACH)
    ranges = np.c_[[count + 1, *starts], [count + 1 + len(starts), *starts[1:], count + 1]].astype("<f4").view("<u4")
    parts = [
        frames(np.zeros(1), ranges[:1]),
        frames(np.arange(count) // PHOTOS_EACH, picture[None]),
        frames(np.zeros(len(starts)), ranges[1:]),
    ]
    with open(folder / "train.rec", "wb") as file:
        for part in parts:
            part.tofile(file)
    lengths = np.concatenate([np.full(len(part), 4 * part.shape[1]) for part in parts])
    offsets = (lengths.cumsum() - lengths).tolist()
    (folder / "train.idx").write_text("".join(f"{key}\t{offset}\n" for key, offset in enumerate(offsets)))


def open_and_load(folder, workers):
    """Seconds to open the set, and the megabytes that each loader process has to itself after 100,000 photos."""
    start = time.perf_counter()
    photos = PhotoSet.find(folder)
    seconds = time.perf_counter() - start
    if not workers:
        return seconds, len(photos), None
    loader = Loading(BATCH, workers).training(CropDataset(photos.images, (8, 8), photos.labels), 0, 0, 1)
    for _ in itertools.islice(loader, 100_000 // BATCH):
        pass
    lines = [Path(f"/proc/{x.pid}/smaps_rollup").read_text().splitlines() for x in multiprocessing.active_children()]
    own = [int(line.split()[1]) for line in itertools.chain(*lines) if line.startswith("Private_Dirty")]
    return seconds, len(photos), statistics.mean(own) / 1000


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["head", "records"])
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--records", type=int, default=5_000_000)
    options = parser.parse_args()
    if options.what == "head":
        for rate in (1.0, 0.1):
            print("Rate {}: {:.2f} s a step, {:.1f} GB at most".format(rate, *apart(head_step, options.classes, rate)))
    else:
        for count, workers in ((options.records // 100, 4), (options.records, 4)):
            with tempfile.TemporaryDirectory() as name:
                write_records(Path(name), count)
                print(
                    "Opened in {:.1f} s: {:,} photos; {:.0f} MB a worker".format(*apart(open_and_load, name, workers))
                )
                Path(name, "train.idx").unlink()
                print("Without the index, in {:.1f} s: {:,} photos".format(*apart(open_and_load, name, 0)))
