"""LFW after the same minutes of training from scratch: the plain loop, or facekit's `quick` recipe.

python scripts/training_race.py plain|facekit CROPS OUT [--minutes 30]
CROPS has a folder for each person, none of whom is in LFW. Run one side at a time, or each on its own core.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import plain_training

from facekit import Pipeline
from facekit.core.card import ModelCard
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import evaluate
from facekit.export.to_onnx import export
from facekit.network import Network

LFW = Path(__file__).parents[2] / "shared/data/lfw"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("side", choices=["plain", "facekit"])
parser.add_argument("crops")
parser.add_argument("out", type=Path)
parser.add_argument("--minutes", type=float, default=30)
parser.add_argument("--batch-size", type=int, default=32, help="of the plain loop")
parser.add_argument("--mixed", action="store_true", help="mixed precision in the plain loop")
options = parser.parse_args()

if options.side == "plain":
    module, seen, _ = plain_training.train(
        options.crops, "mobilefacenet", options.batch_size, 60 * options.minutes, options.mixed
    )
    print(f"{seen:,} images seen")
    export(Network(module, "", {}, ModelCard("plain"))).save(options.out / "model.onnx")
else:
    settings = ["experiment=quick", f"data.root={options.crops}", f"out={options.out}", f"minutes={options.minutes}"]
    subprocess.run([sys.executable, "-m", "facekit", "train", *settings], check=True)
protocol = read_protocol(LFW / "pairs.txt", LFW / "crops")
print(json.dumps(evaluate(Pipeline(options.out / "model.onnx"), protocol, aligned=True).to_json()))
