"""facekit's SOAP against pytorch-optimizer's and AdamW, each recovering the same cut on the same batches.

pip install pytorch-optimizer
python scripts/soap_comparison.py MODEL.onnx CROPS [--steps 100] [--runs facekit:0.01 peer:0.001] [KEY=VALUE ...]
The error is the squared distance between the child's and the parent's unit embeddings, on people held out of recovery.
"""

import argparse
import copy
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from pytorch_optimizer import SOAP

from facekit.evaluation.protocols import images_of
from facekit.jobs.compress import Plan
from facekit.jobs.configuration import compose
from facekit.jobs.settings import request_of
from facekit.models.fast_cpu import keep_freed_memory
from facekit.models.soap import Soap
from facekit.network import Network
from facekit.pruning.repair import recovery
from facekit.tasks.kinds import task_for
from facekit.tasks.recognition.probe import embed_crops

OPTIMIZERS = {
    "facekit": Soap,
    "peer": lambda named: SOAP([x for _, x in named], weight_decay=0),
    "adamw": lambda named: torch.optim.AdamW(named, weight_decay=0, fused=True),
}
RUNS = ["facekit:0.01", "peer:0.0003", "peer:0.001", "peer:0.003", "adamw:0.0003", "adamw:0.001"]


def recover(cut, parent, probe, name, lr, steps):
    """The recovered model, and the mean seconds from one step to the next."""
    child, ends = copy.deepcopy(cut), []

    def make(named):
        optimizer = OPTIMIZERS[name](named)
        optimizer.register_step_post_hook(lambda *_: ends.append(time.perf_counter()))
        return optimizer

    torch.manual_seed(1)
    with mock.patch.object(recovery, "Soap", make):
        recovery.Recovery(steps=steps, lr=lr).run(child, parent, probe)
    return child, statistics.mean(torch.tensor(ends, dtype=torch.float64).diff().tolist())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("crops")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--runs", nargs="+", default=RUNS, metavar="NAME:RATE")
options, overrides = parser.parse_known_args()
config = compose("prune", [f"data.root={options.crops}", "recover.steps=0", *overrides])
torch.manual_seed(0)
keep_freed_memory()
parent = Network.load(options.model)
with tempfile.TemporaryDirectory() as scratch:
    plan, task = Plan.checked(config, parent), task_for(parent, request_of(config, Path(scratch), cutting=True))
    probe, unseen = task.probe(parent, plan.calibration_images), images_of(task.splits.final)
    cut, wanted = plan.pruner.prune(parent.module, probe, plan.device).model, embed_crops(parent, unseen)

    def error(module):
        return ((embed_crops(replace(parent, module=module), unseen) - wanted) ** 2).sum(1).mean()

    print(f"Before recovery: {error(cut):.3f}, on {len(unseen)} photos\n\n| Optimiser | Rate | Error | ms a step |")
    for name, lr in (run.split(":") for run in options.runs):
        child, seconds = recover(cut, parent.module, probe, name, float(lr), options.steps)
        print(f"| {name} | {lr} | {error(child):.3f} | {1000 * seconds:.0f} |", flush=True)
