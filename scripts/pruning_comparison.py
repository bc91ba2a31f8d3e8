"""facekit beside Torch-Pruning, at equal measured speed and in equal time, with the same photos and the same int8.

    run MODEL --crops DIR --out DIR --methods ... [KEY=VALUE ...]     prunes, and skips the files that exist
    report MODEL --out DIR --data DIR                                scores every file on LFW and CFP, and times them

`run` takes a detector too, with scenes as its --crops; scripts/pipeline_table.py scores those results. The methods are
    facekit               `facekit prune` with budget.latency
    tp                    Torch-Pruning's best cut, and AdamW at its best rate; finding those is not counted in its time
    tp+recovery           the same cut, and facekit's recovery
    any other             that `pruning=` method by its own rule, in floats
"""

import argparse
import copy
import json
import logging
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from facekit.evaluation.latency import measure_costs, time_models
from facekit.evaluation.metrics import Scores
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import Evaluation
from facekit.inference.embedder import Embedder
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile
from facekit.runtime.sessions.base import Choice
from facekit.runtime.tuning import choose

# CFP's photos 11 to 14 of each person are profiles.
FIRST_PROFILE = 11


def run(options, overrides):
    from facekit.jobs import prune
    from facekit.jobs.configuration import compose

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("facekit").setLevel(logging.INFO)
    for method in options.methods:
        own_rule = method not in ("facekit", "tp", "tp+recovery")
        name = f"{method}_{'own' if own_rule else options.share}_{options.minutes:g}min"
        out = options.out / f"{name}.onnx"
        if out.exists():
            continue
        budget = f"pruning={method}" if own_rule else f"budget.latency={options.share}"
        config = compose("prune", [budget, "compute.threads=1", f"recover.minutes={options.minutes}", *overrides])
        config.model, config.out, config.data.root = map(str, (options.model, out, options.crops))
        start, used = time.monotonic(), time.process_time()
        if method.startswith("tp"):
            run_peer(config, options, with_recovery=method != "tp")
        else:
            prune.run(config)
        print(f"{name}: {time.monotonic() - start:.0f} s in all, {time.process_time() - used:.0f} s of CPU", flush=True)


def run_peer(config, options, with_recovery):
    import torch
    import torch_pruning_peer as peer

    from facekit.export.to_onnx import export, load_parent
    from facekit.jobs.compress import Plan, to_int8
    from facekit.jobs.settings import request_of
    from facekit.models.fast_cpu import keep_freed_memory
    from facekit.network import Network
    from facekit.pruning.graph.layers import trace_layers
    from facekit.tasks.kinds import task_for

    torch.manual_seed(0)
    keep_freed_memory()
    parent, file = load_parent(config.model)
    plan, dense = Plan.checked(config, parent, file), parent.module.to(memory_format=torch.channels_last)
    task = task_for(parent, request_of(config, options.out, cutting=True))
    probe = task.probe(parent, plan.calibration_images)
    # Both of its rows start from one cut.
    saved, record = (options.out / f"tp_{options.share}.{suffix}" for suffix in ("ckpt", "json"))
    if not record.exists():
        device = plan.device.try_int8(torch.cat(probe.pieces[:3])) or plan.device
        layers = trace_layers(dense, probe.example)
        # Cutting the narrowest layers, among which are a detector's outputs, destroys a model.
        ignored = [x.name for x in layers if x is layers[-1] or x.filters <= 20 or options.peer_layers not in x.name]
        parent.child(peer.best_cut(dense, probe, ignored, options.share, device.latency_shares), "tp").save(saved)
        record.write_text(json.dumps(device.float_layers))
    child, float_layers = Network.load(saved), json.loads(record.read_text())
    minutes = options.minutes + options.peer_extra
    if with_recovery:
        replace(plan.pruner.recovery, minutes=minutes).run(child.module, copy.deepcopy(dense), probe)
    else:
        lr = options.peer_lr or peer.best_rate(child.module, dense, probe)
        print(f"Distilled for {peer.distil(child.module, dense, probe, lr, peer.for_minutes(minutes))} steps")
    model = export(child)
    model = model if float_layers is None else to_int8(model, probe, float_layers)
    task.calibrated(file, model, plan.compute).save(config.out)


def score(file, data, cache):
    record = cache / f"{file.stem}.scores.json"
    if not record.exists() or record.stat().st_mtime < file.stat().st_mtime:
        model = ModelFile.open(file)
        embedder = Embedder(model, Compute(precision="int8" if model.card.quantised else "fp32"))
        figures = {}
        lfw = read_protocol(data / "lfw/pairs.txt", data / "lfw/crops")
        result = Evaluation("", lfw, embedder.embed_all(lfw.images))
        figures["LFW"] = result.accuracy, result.scores.tar_at(1e-4)
        photos = sorted((data / "cfp/crops").glob("*/*.jpg"))
        rows, people = embedder.embed_all(list(map(str, photos))), np.array([x.parent.name for x in photos])
        turned = np.array([int(x.stem.rpartition("_")[2]) >= FIRST_PROFILE for x in photos])
        cosines, same = rows[~turned] @ rows[turned].T, people[~turned, None] == people[turned]
        cfp = read_protocol(data / "cfp/pairs.txt", data / "cfp/crops")
        listed = rows[[photos.index(Path(image)) for image in cfp.images]]
        figures["CFP"] = (
            Evaluation("", cfp, listed).accuracy,
            Scores.of_pairs(cosines.ravel(), same.ravel()).tar_at(1e-3),
        )
        record.write_text(json.dumps({name: [100 * x for x in pair] for name, pair in figures.items()}))
    return json.loads(record.read_text())


def report(options, _):
    files = [options.model, *sorted(options.out.glob("*.onnx"))]
    rows = [{"name": file.stem, **score(file, options.data, options.out)} for file in files]
    if options.no_timing:
        for row in rows:
            print(row["name"], *(f"{name} {row[name][0]:.2f} / {row[name][1]:.2f}" for name in ("LFW", "CFP")))
        return
    models = [ModelFile.open(file) for file in files]
    costs = measure_costs(models, Compute(threads=1), seconds=2)
    fastest = costs[0].precision
    plain, rewritten = time_models([models[0]] * 2, [Choice("openvino", fastest), choose(models[0], 1)], 1, 2)
    print(f"{costs[0].cpu}, one thread. The parent takes {rewritten:.2f} ms, and {plain:.2f} ms with no rewrites.\n")
    print("| Model | MACs | Precision | Speed | LFW | CFP |\n|---|---|---|---|---|---|")
    for row, cost in zip(rows, costs, strict=True):
        row["speed"] = costs[0].latency_ms / cost.latency_ms
        cells = [f"{cost.macs / costs[0].macs:.0%}", cost.precision, f"{row['speed']:.2f}x"]
        cells += [f"{row[name][0]:.2f} / {row[name][1]:.2f}" for name in ("LFW", "CFP")]
        print(f"| {row['name']} | {' | '.join(cells)} |")
    if options.plot:
        plot(rows, options.plot)


def plot(rows, path):
    from matplotlib.figure import Figure

    series = {
        "facekit": ("facekit", "o", "#2563eb"),
        "tp+recovery": ("Torch-Pruning, facekit's recovery", "s", "#f59e0b"),
        "tp": ("Torch-Pruning", "D", "#dc2626"),
    }
    figure = Figure((9, 3.8), dpi=110, layout="constrained")
    labels = {"LFW": "LFW: TAR at FAR 1e-4, %", "CFP": "CFP profiles: TAR at FAR 1e-3, %"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        axes.plot(1, rows[0][key][1], "k*", markersize=11, label=f"{rows[0]['name']}, dense")
        for method, (name, marker, colour) in series.items():
            if points := [(row["speed"], row[key][1]) for row in rows if row["name"].startswith(f"{method}_")]:
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=name)
        axes.set(xlabel="Times as fast", ylabel=label)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["run", "report"])
    parser.add_argument("model", type=Path, help="an imported recogniser")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--crops", type=Path, help="run: aligned photos, in a folder for each person")
    parser.add_argument("--methods", nargs="+", default=["facekit", "tp", "tp+recovery"])
    parser.add_argument("--share", type=float, default=0.5, help="of the time")
    parser.add_argument("--minutes", type=float, default=10, help="of recovery")
    parser.add_argument("--peer-extra", type=float, default=1.5, help="minutes added to the peer's, for our cut's time")
    parser.add_argument("--peer-lr", type=float, help="in place of trying several")
    parser.add_argument("--peer-layers", default="", help="the peer cuts only layers with this in their names")
    parser.add_argument("--data", type=Path, help="report: a folder with lfw/ and cfp/")
    parser.add_argument("--no-timing", action="store_true", help="report: accuracy only, for a busy machine")
    parser.add_argument("--plot", type=Path)
    arguments, settings = parser.parse_known_args()
    arguments.out.mkdir(exist_ok=True)
    {"run": run, "report": report}[arguments.action](arguments, settings)
