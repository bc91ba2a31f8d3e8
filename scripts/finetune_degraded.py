"""Fine-tunes the shared MobileFaceNet on low-resolution LFW crops, and scores it on other people's.

python scripts/finetune_degraded.py OUT [--side 16] [SETTING=VALUE ...]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import cv2

from facekit import Pipeline
from facekit.core.files import write_bytes
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import evaluate
from facekit.runtime.importing import import_model

DATA = Path(__file__).parents[2] / "shared/data"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--side", type=int, default=16, help="the pixels across that a crop is reduced to")
options, settings = parser.parse_known_args()

crops, parent = options.out / f"crops-{options.side}", options.out / "parent.onnx"
for file in [] if crops.exists() else DATA.glob("lfw/crops/*/*.jpg"):
    small = cv2.resize(cv2.imread(str(file)), (options.side, options.side), interpolation=cv2.INTER_AREA)
    content = cv2.imencode(".jpg", cv2.resize(small, (112, 112)))[1].tobytes()
    write_bytes(crops / file.parent.name / file.name, content, durable=False)
import_model(DATA / "models/mobilefacenet_casia.onnx", "arcface").save(parent)
data = [f"data.root={crops}", f"data.list={DATA}/lfw/train-outside-folds-1-3.txt", "data.holdout=0.1"]
run = ["experiment=finetune", f"model={parent}", *data, f"out={options.out}/run", "trainer.max_epochs=2", *settings]
subprocess.run([sys.executable, "-m", "facekit", "train", *run], check=True)
for name, folder in (("degraded", crops), ("sharp", DATA / "lfw/crops")):
    protocol = read_protocol(DATA / "lfw/pairs-folds-1-3.txt", folder)
    scores = [evaluate(Pipeline(x), protocol, aligned=True).accuracy for x in (parent, options.out / "run/model.onnx")]
    print("Folds 1 to 3, {}: {:.2%} before, {:.2%} after".format(name, *scores))
