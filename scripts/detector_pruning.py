"""A detector pruned to a share of its measured time, by facekit or by Torch-Pruning, with the same minutes of recovery.

python scripts/detector_pruning.py facekit|VARIANT MODEL.onnx IMAGES LABELS OUT.onnx [--share 0.69] [--minutes 10]
A VARIANT is magnitude or taylor, a dash, and local or global. `scripts/pipeline_table.py` scores the results.
"""

import argparse
import logging
import subprocess
import sys
import time

import torch
from torch_pruning_peer import cut

from facekit.export.device import device_for
from facekit.export.to_onnx import export
from facekit.jobs.configuration import compose
from facekit.jobs.settings import request_of
from facekit.models.fast_cpu import has_fast_bfloat16, keep_freed_memory
from facekit.network import Network
from facekit.runtime.engine import Compute
from facekit.tasks.kinds import task_for


def peer_cut(parent, probe, variant, share):
    """The lowest ratio that reaches the share of the time."""
    dense = parent.module
    for batch in probe.batches if variant.startswith("taylor") else ():
        probe.loss(dense, batch).backward()
    # The outputs, and the narrow layers that facekit leaves whole too: cutting those destroys the model.
    ignored = [name for name, layer in dense.named_children() if len(layer.weight) <= 20]
    models = [cut(dense, probe.example, variant, ignored, ratio) for ratio in torch.arange(0.15, 0.51, 0.025).tolist()]
    shares = device_for(parent, Compute()).latency_shares(models)
    print("Shares of the time:", [round(x, 2) for x in shares])
    return next(model for model, measured in zip(models, shares, strict=True) if measured <= share)


def peer_recover(child, parent, probe, minutes, lr):
    """AdamW, with facekit's own windows and distillation loss."""
    child, parent = (model.to(memory_format=torch.channels_last) for model in (child, parent))
    optimizer, start = torch.optim.AdamW(child.parameters(), lr, weight_decay=0, fused=True), time.monotonic()
    for step, images in enumerate(probe.stream(), 1):
        if (done := (time.monotonic() - start) / (60 * minutes)) >= 1:
            return step
        with torch.autocast("cpu", enabled=has_fast_bfloat16(images.device)):
            with torch.no_grad():
                wanted = parent(images)
            found = child(images)
        optimizer.param_groups[0]["lr"] = lr * min(step / 25, 1) * (1 - done)
        optimizer.zero_grad()
        probe.miss(found, wanted).square().sum(1).mean().backward()
        optimizer.step()


parser = argparse.ArgumentParser(description=__doc__)
for name in ("side", "model", "images", "labels", "out"):
    parser.add_argument(name)
parser.add_argument("--share", type=float, default=0.69)
parser.add_argument("--minutes", type=float, default=10)
parser.add_argument("--lr", type=float, default=1e-3, help="the peer's")
options, extra = parser.parse_known_args()
settings = [
    f"model={options.model}",
    f"data.root={options.images}",
    f"data.list={options.labels}",
    f"out={options.out}",
]
settings += ["batch_size=8", f"recover.minutes={options.minutes}", f"budget.latency={options.share}"]
if options.side == "facekit":
    subprocess.run(
        [sys.executable, "-m", "facekit", "prune", *settings, "pruning=latency_sensitivity", *extra], check=True
    )
else:
    logging.basicConfig(level=logging.WARNING)
    torch.manual_seed(0)
    keep_freed_memory()
    parent = Network.load(options.model)
    config = compose("prune", [*settings, *extra])
    task = task_for(parent, request_of(config, None, cutting=True))
    probe = task.probe(parent, config.calibration_images)
    child = peer_cut(parent, probe, options.side, options.share)
    steps = peer_recover(child, parent.module, probe, options.minutes, options.lr)
    print(f"{options.side}: {steps} steps; AP on held-out windows {probe.evaluate(child):.4f}")
    task.calibrated(export(parent), export(parent.child(child, options.side)), Compute()).save(options.out)
