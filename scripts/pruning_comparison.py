"""Every pruning method beside Torch-Pruning, on one model, one data set and one allowance of time.

    run     prunes with each method at each share, and skips files that exist
    report  scores every file on LFW, times them side by side, and draws the plot

Methods are facekit's `pruning=` names, and tp-VARIANT for Torch-Pruning.
"""

import argparse
import json
import logging
import re
import time
from pathlib import Path

from facekit.evaluation.latency import measure_costs
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.verification import evaluate
from facekit.inference.pipeline import Pipeline
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile

OURS = ["reconstruction", "feature_svd", "gradient_count", "latency_sensitivity", "magnitude", "random"]
PEERS = [f"tp-{importance}-{scope}" for importance in ("magnitude", "taylor") for scope in ("local", "global")]


def run(options):
    import torch_pruning_peer

    from facekit.data.photo_set import PhotoSet
    from facekit.export.to_onnx import export
    from facekit.jobs import prune
    from facekit.jobs.configuration import compose

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("facekit").setLevel(logging.INFO)
    for share in options.shares:
        for method in options.methods:
            out = (
                options.out
                / f"{method}_{share}_{options.minutes:g}min{f'_lr{options.peer_lr:g}' * (method in PEERS)}.onnx"
            )
            if out.exists():
                continue
            start = time.monotonic()
            if method in PEERS:
                files = PhotoSet.find(options.crops, options.list).images
                minutes = options.minutes + options.peer_extra
                child = torch_pruning_peer.run(
                    options.model, options.weights, files, method[3:], share, minutes, options.peer_lr
                )
                export(child).save(out)
            else:
                config = compose(
                    "prune",
                    [f"pruning={method}", f"budget.macs={share}", f"recover.minutes={options.minutes}"],
                )
                config.model, config.out, config.data.root, config.data.list = map(
                    str, (options.model, out, options.crops, options.list)
                )
                if method == "latency_sensitivity":
                    # With its usual 1%, too few layers are targets to reach these budgets.
                    config.pruning.criterion.share = 0.002
                prune.run(config)
            print(f"{out.name}: {time.monotonic() - start:.0f} s in all", flush=True)


def score(file, protocol, cache):
    record = cache / f"{file.stem}.lfw.json"
    if not record.exists() or record.stat().st_mtime < file.stat().st_mtime:
        result = evaluate(Pipeline(file, runtime="openvino", precision="fp32"), protocol, aligned=True)
        record.write_text(json.dumps({"accuracy": 100 * result.accuracy, "tar": 100 * result.scores.tar_at(1e-4)}))
    return json.loads(record.read_text())


def report(options):
    protocol = read_protocol(options.lfw / "pairs.txt", options.lfw / "crops")
    files = [options.model, *sorted(options.out.glob("*.onnx"))]
    rows = [{"name": file.stem, **score(file, protocol, options.out)} for file in files]
    if options.no_timing:
        for row in rows:
            print(f"{row['name']:50}{row['accuracy']:.2f}  {row['tar']:.1f}")
        return
    costs = measure_costs(
        [ModelFile.open(file) for file in files], Compute(runtime="openvino", precision=options.precision)
    )
    print(
        f"{costs[0].cpu}, {costs[0].threads} threads, {costs[0].precision}\n\n"
        "| Model | MACs | ms | LFW | TAR at 1e-4 |\n|---|---|---|---|---|"
    )
    for row, cost in zip(rows, costs, strict=True):
        row["ms"] = cost.latency_ms
        print(
            f"| {row['name']} | {cost.macs / costs[0].macs:.0%} | {row['ms']:.2f} "
            f"| {row['accuracy']:.2f} | {row['tar']:.1f} |"
        )
    if options.plot:
        plot(rows, options.plot)


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 3.8), dpi=110, layout="constrained")
    dense, series = rows[0], {}
    for row in rows[1:]:
        method, _, minutes = re.match(r"(.+)_([\d.]+)_([\d.]+)min", row["name"]).groups()
        series.setdefault((method in PEERS, method == "reconstruction", float(minutes)), []).append(row)
    shortest = min(minutes for *_, minutes in series)
    for axes, key, label in zip(
        figure.subplots(1, 2), ("accuracy", "tar"), ("LFW accuracy, %", "TAR at FAR 1e-4, %"), strict=True
    ):
        axes.plot(dense["ms"], dense[key], "k*", markersize=11, label="Dense")
        for (peer, default, minutes), points in sorted(
            series.items(), key=lambda item: (item[0][0], not item[0][1], -item[0][2])
        ):
            name, colour = (
                ("Torch-Pruning", "#ea580c")
                if peer
                else ("facekit", "#2563eb")
                if default
                else ("Other criteria", "#94a3b8")
            )
            marker = "o" if minutes == shortest else "s" if minutes <= 10 else "D"
            face = "none" if minutes == shortest else colour
            xs, ys = [x["ms"] for x in points], [x[key] for x in points]
            axes.plot(xs, ys, marker, color=colour, markerfacecolor=face, label=f"{name}, {minutes:g} min")
        axes.set(xlabel="Latency, ms", ylabel=label)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["run", "report"])
    parser.add_argument("--model", type=Path, required=True, help="the imported MobileFaceNet")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--weights", type=Path, help="run: the same net with BatchNorm, as safetensors")
    parser.add_argument("--crops", type=Path, help="run: aligned recovery photos")
    parser.add_argument("--list", type=Path, help="run: their list file")
    parser.add_argument("--methods", nargs="+", default=OURS + PEERS, choices=OURS + PEERS)
    parser.add_argument("--shares", nargs="+", type=float, default=[0.5, 0.3])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument(
        "--peer-extra", type=float, default=1, help="minutes added to the peer's, for the time our cuts take"
    )
    parser.add_argument("--peer-lr", type=float, default=3e-3)
    parser.add_argument("--lfw", type=Path, help="report: a folder with pairs.txt and crops/")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--no-timing", action="store_true", help="report: accuracy only, for a busy machine")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    {"run": run, "report": report}[arguments.action](arguments)
