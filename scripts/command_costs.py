"""Time and peak memory of every command and public function, on a usual input and on one ten times as large.

python scripts/command_costs.py [NAME...]      Linux only. Each command runs in a new process, with a warm cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DATA = Path(__file__).parents[2].absolute() / "shared/data"
# Apart, since a child's peak memory starts from its parent's.
SET_UP = """
import sys, pathlib, cv2, torch
from facekit.core.card import ModelCard
from facekit.models.backbones.mobilefacenet import MobileFaceNet
from facekit.network import Network
for size, width in ((1, 1.0), (10, 3.3)):
    name = f"{MobileFaceNet.__module__}.MobileFaceNet"
    Network(MobileFaceNet(width=width), name, {"width": width}, ModelCard("net")).save(f"net{size}.ckpt")
    cv2.imwrite(f"photo{size}.jpg", cv2.resize(cv2.imread(sys.argv[1]), (round(1000 * size**0.5),) * 2))
"""
API = """
import sys, timeit, numpy as np
from facekit import Gallery, Pipeline
size = int(sys.argv[1])
pipeline, photo = Pipeline(), f"photo{size}.jpg"
rows = np.random.default_rng(0).standard_normal((10_000 * size, 128), np.float32)
rows /= np.linalg.norm(rows, axis=1, keepdims=True)
gallery, numbers = Gallery(f"api{size}.db", pipeline), iter(range(9))
pipeline.embed(photo)
for name, call in {
    "Pipeline.detect": lambda: pipeline.detect(photo),
    "Pipeline.embed": lambda: pipeline.embed(photo),
    "Pipeline.embed_subject": lambda: pipeline.embed_subject(photo),
    "Pipeline.verify": lambda: pipeline.verify(photo, photo),
    "Pipeline.scan": lambda: list(pipeline.scan(f"photos{size}")),
    "Gallery.add_embeddings": lambda: gallery.add_embeddings(map(str, range(len(rows))), rows),
    "Gallery.search": lambda: gallery.search(rows[:1]),
    "Gallery.identify": lambda: gallery.identify(photo),
    "Gallery.enroll": lambda: gallery.enroll("a", photo),
    "Gallery.people": gallery.people,
    "Gallery.remove": lambda: gallery.remove(str(next(numbers))),
}.items():

    print(name, 1000 * sorted(timeit.repeat(call, number=1, repeat=3))[1], sep="\\t")
"""
PHOTOS, CROPS, MODELS = "100 / 1,000 photos", "500 / 5,000 crops", "1 M / 10 M weights"
# The inputs, and the command. `{}` is 1 or 10.
COMMANDS = {
    "--help": ("", "--help"),
    "verify": ("1 / 10 megapixels", "verify photo{}.jpg photo{}.jpg"),
    "detect": (PHOTOS, "detect photos{}"),
    "embed": (PHOTOS, "embed photos{} --out out.npz"),
    "prepare": (PHOTOS, "prepare photos{} prepared{}"),
    "enroll": (PHOTOS, "enroll people{}.db photos{}"),
    "identify": (PHOTOS, "identify people{}.db photos{}"),
    "gallery list": (PHOTOS, "gallery list people{}.db"),
    "gallery migrate": (PHOTOS, "gallery migrate people{}.db"),
    "gallery remove": (PHOTOS, "gallery remove people{}.db PERSON"),
    "cluster": (PHOTOS, "cluster photos{} --report faces.html"),
    "audit": (PHOTOS, "audit photos{} --report faces.html"),
    "calibrate": (CROPS, "calibrate --images crops{} --aligned --out calibrated.onnx"),
    "evaluate": (CROPS, "evaluate --images crops{} --aligned --report report.html"),
    "evaluate --labels": ("6 / 60 scenes", f"evaluate --labels scenes{{}}.txt --images {DATA}/wider/images"),
    "export": (MODELS, "export net{}.ckpt --out net{}.onnx"),
    "export --int8": (CROPS, "export model.onnx --int8 --images crops{} --out int8.onnx"),
    "import": (MODELS, "import net{}.onnx --preset arcface --out imported.onnx"),
    "bench": (MODELS, "bench --model net{}.onnx --profile profile.json"),
    "zoo push": (MODELS, "zoo push net{}.onnx team"),
    "zoo pull": (MODELS, "zoo pull net{}"),
    "zoo info": (MODELS, "zoo info net{}.onnx"),
    "zoo list": ("", "zoo list"),
    "train": (f"{CROPS}, one epoch", "train data.root=crops{} out=run{} trainer.max_epochs=1"),
    "prune": (f"{CROPS}, no recovery", "prune model=model.onnx data.root=crops{} out=less.onnx recover.minutes=0"),
    "demo": ("", "demo"),
}


def run(command, statuses=(0,)):
    """Seconds, and peak megabytes."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", "facekit", *command.split()], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert os.waitstatus_to_exitcode(status) in statuses, log.read()[-2000:]
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def set_up():
    photos, crops = sorted(DATA.glob("lfw/photos/*/*")), sorted(DATA.glob("lfw/crops/*/*"))
    scenes = (DATA / "wider/wider_face_val_bbx_gt.txt").read_text().splitlines(keepends=True)
    starts = [number for number, line in enumerate(scenes) if ".jpg" in line]
    for size in (1, 10):
        for folder, files in ((f"photos{size}", photos[: 100 * size]), (f"crops{size}", crops[: 500 * size])):
            for file in files:
                Path(folder, file.parent.name).mkdir(parents=True, exist_ok=True)
                Path(folder, file.parent.name, file.name).symlink_to(file)
        chosen = range(0, 60, 10 // size)
        Path(f"scenes{size}.txt").write_text("".join(x for at in chosen for x in scenes[starts[at] : starts[at + 1]]))
    subprocess.run([sys.executable, "-c", SET_UP, photos[0]], check=True)
    os.environ.update(
        FACEKIT_MODEL="model.onnx", FACEKIT_DETECTOR="yunet.onnx", FACEKIT_ZOO="team", FACEKIT_CACHE="cache"
    )
    run(f"import {DATA}/models/mobilefacenet_casia.onnx --preset arcface --out model.onnx")
    run(f"import {DATA}/models/face_detection_yunet_2023mar.onnx --preset yunet --out yunet.onnx")
    run("calibrate --images crops1 --aligned")
    print(
        "First `verify`, which measures the runtimes: {:.2f} s, {:.0f} MB\n".format(
            *run("verify photo1.jpg photo1.jpg")
        )
    )
    run("embed photos1 --out out.npz")
    return photos[0].parent.name


with tempfile.TemporaryDirectory() as work:
    os.chdir(work)
    first_person = set_up()
    print("| Command | Input | Seconds | Peak MB |\n|---|---|---|---|")
    for name, (inputs, command) in COMMANDS.items():
        if name in (sys.argv[1:] or COMMANDS):
            sizes = ("1", "10") if inputs else ("1",)
            # Some of the photos have a bystander, which `enroll` reports.
            statuses = (0, 2) if name == "enroll" else (0,)
            costs = [run(command.replace("{}", size).replace("PERSON", first_person), statuses) for size in sizes]
            seconds, peaks = " / ".join(f"{x:.2f}" for x, _ in costs), " / ".join(f"{x:,.0f}" for _, x in costs)
            print(f"| `{name}` | {inputs} | {seconds} | {peaks} |", flush=True)
    if "api" in (sys.argv[1:] or ["api"]):
        print("\n| Function | Milliseconds |\n|---|---|")
        outputs = [subprocess.check_output([sys.executable, "-c", API, size], text=True) for size in ("1", "10")]
        for small, large in zip(*(output.splitlines() for output in outputs), strict=True):
            (name, a), (_, b) = small.split("\t"), large.split("\t")
            print(f"| `{name}` | {float(a):,.1f} / {float(b):,.1f} |")
