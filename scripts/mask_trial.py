"""What `dynamic_mask` does to a fine-tune on few people: errors on people never seen, and the compressed file's size.

python scripts/mask_trial.py MODEL CROPS DATA OUT [--rates 0 0.1 0.2 0.4] [--people 40] [SETTING=VALUE ...]
CROPS has a folder for each person. DATA has lfw/ and cfp/, each with crops/ and its pairs. OUT keeps finished runs.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
import pytorch_lightning as pl

from facekit.core.files import write_bytes
from facekit.data.photo_set import PhotoSet
from facekit.evaluation.protocols import from_people, read_protocol
from facekit.evaluation.verification import Evaluation
from facekit.export.to_onnx import to_onnx
from facekit.inference.embedder import Embedder
from facekit.jobs import settings
from facekit.jobs.configuration import compose
from facekit.models.fast_cpu import keep_freed_memory
from facekit.network import Network
from facekit.runtime.engine import Compute
from facekit.tasks.kinds import task_for
from facekit.training.mask_callback import MaskCallback
from facekit.training.trainer import latest_metrics

UNSEEN_PEOPLE, SEEDS = 200, 3
# The channel and spatial rates, as a share of the whole set's.
LOCAL_SHARE = 0.75


def fine_tuned(options, photos, rate, seed):
    """The network and its last metrics. The seed picks the people too, and all rates get the same ones."""
    people = np.random.default_rng(seed).permutation(len(photos.names))[: options.people]
    few, listing = photos.only(np.isin(photos.labels, people)), options.out / f"people-{seed}.csv"
    write_bytes(listing, "".join(f"{x},{name}\n" for x, name in zip(few.images, few.people, strict=True)).encode())
    rates = {"r_set": rate, "r_channel": LOCAL_SHARE * rate, "r_spatial": LOCAL_SHARE * rate}
    mask = ["pruning=dynamic_mask", *(f"pruning.mask.{name}={x}" for name, x in rates.items())] if rate else []
    data = [f"data.root={options.crops}", f"data.list={listing}", "data.holdout=0"]
    config = compose("train", ["experiment=finetune", f"model={options.model}", *data, *mask, *options.overrides])
    config.seed = pl.seed_everything(seed, verbose=False)
    network = settings.network_of(config, "tuned", Network.load(options.model))
    training = settings.training_of(config, settings.recipe_of(config), None)
    module = task_for(network, settings.request_of(config, options.out, False, training)).module(training)
    masks = [MaskCallback(settings.pruner_of(config).masking)] if rate else []
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    limits = {name: config.trainer[name] for name in ("max_epochs", "gradient_clip_val")}
    trainer = pl.Trainer(callbacks=masks, devices=1, limit_val_batches=0, **limits, **quiet)
    trainer.fit(module)
    return module.network, latest_metrics(trainer)


def figures(network, metrics, protocols):
    model = to_onnx(network)
    embedder = Embedder(model, Compute(runtime="openvino", precision="fp32"))
    unseen, lfw, cfp = (Evaluation("", x, embedder.embed_all(x.images)) for x in protocols)
    return {
        "Zeros in the targets, %": 100 * metrics.get("mask/sparsity", 0),
        "gzip, MB": len(gzip.compress(model.parse().SerializeToString())) / 1e6,
        "Training loss": metrics.get("train/loss", np.nan),
        "Unseen people, EER": 100 * unseen.scores.equal_error_rate(),
        "LFW": 100 * lfw.accuracy,
        "CFP": 100 * cfp.accuracy,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("crops", "data", "out"):
        parser.add_argument(name, type=lambda x: Path(x).resolve())
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rates", type=float, nargs="+", default=[0, 0.1, 0.2, 0.4], help="of `r_set`; 0 is no mask")
    parser.add_argument("--people", type=int, default=40)
    options = parser.parse_intermixed_args()
    keep_freed_memory()
    photos = PhotoSet.find(options.crops)
    photos, held = photos.hold_out(UNSEEN_PEOPLE / len(photos.names))
    protocols = [
        from_people("unseen", list(held.images), held.people),
        read_protocol(options.data / "lfw/pairs-folds-1-2.txt", options.data / "lfw/crops"),
        read_protocol(options.data / "cfp/pairs.txt", options.data / "cfp/crops"),
    ]
    for rate in (None, *options.rates):
        files = [options.out / f"{rate}-{seed}.json" for seed in range(1 if rate is None else SEEDS)]
        for seed, file in enumerate(files):
            if not file.exists():
                run = (Network.load(options.model), {}) if rate is None else fine_tuned(options, photos, rate, seed)
                write_bytes(file, json.dumps(figures(*run, protocols)).encode())
        rows = [json.loads(file.read_text()) for file in files]
        if rate is None:
            print(f"| `r_set` | {' | '.join(rows[0])} |\n" + "|---" * (1 + len(rows[0])) + "|")
        columns = np.array([[*row.values()] for row in rows]).T
        cells = [f"{x.mean():.2f}" + (f" ± {x.std(ddof=1):.2f}" if len(x) > 1 else "") for x in columns]
        print(f"| {'Not tuned' if rate is None else rate} | {' | '.join(cells)} |", flush=True)
