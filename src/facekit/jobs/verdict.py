"""What a cut or a fine-tune achieved, in plain words."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from facekit.evaluation.comparison import Comparison
from facekit.evaluation.terms import at_rate
from facekit.models.window import margins_of
from facekit.network import Network
from facekit.pruning.budget import Budget
from facekit.pruning.graph.layers import trace_layers, weighted
from facekit.pruning.graph.swaps import swaps_made

log = logging.getLogger(__name__)

# A count may include a little that no cut touches, and two timings of one model differ by a few percent.
SLACK = {"macs": 1.01, "params": 1.01, "latency": 1.05}

Widths = dict[str, tuple[int, int]]


def describe_cut(comparison: Comparison, parent: Network, child: Network, obstacles: Mapping[str, str]) -> Widths:
    """Add what was done to the comparison's facts and notes. Returns each layer's channels before and after."""
    layers = trace_layers(parent.module, parent.example)
    left = {layer.name: layer for layer in trace_layers(child.module, child.example)}
    for facts, network, names in zip(comparison.facts, (parent, child), ([x.name for x in layers], left), strict=True):
        weights = [weighted(network.module, name).weight for name in names]
        facts["zero_weights"] = sum(int((weight == 0).sum()) for weight in weights) / sum(map(torch.numel, weights))
    if any(margins := margins_of(weighted(child.module, layers[0].name))):
        comparison.notes.append(f"It takes the same crops, and skips {margins}.")
    if gone := len(layers) - len(left):
        comparison.notes.append(f"{gone} layers went with whole blocks; they are those with no channels left.")
    if swaps := swaps_made(parent.module, child.module):
        counts = ", ".join(f"{count} of its {op} nodes" for op, count in swaps.items())
        comparison.notes.append(f"Cheaper operators took the place of {counts}.")
    for operator in dict.fromkeys(obstacles.values()):
        held = [name for name in obstacles if obstacles[name] == operator]
        comparison.notes.append(
            f"Left whole because of {operator}: {', '.join(held[:4])}{' and more' * (len(held) > 4)}."
        )
    return {x.name: (x.filters, left[x.name].filters if x.name in left else 0) for x in layers if not x.depthwise}


def judge_cut(comparison: Comparison, budget: Budget, estimate: float, measured: bool) -> str:
    """`estimate` is the pruner's own figure for the budget, and `measured` says whether this is the target machine."""
    before, after = comparison.facts
    macs, time = after["macs"] / before["macs"], after["latency_ms"] / before["latency_ms"]
    ours, theirs = (f"{x['runtime']} {x['precision']}" for x in (after, before))
    runtimes = f"both in {ours}" if ours == theirs else f"it ran in {ours}, and its parent in {theirs}"
    result = (
        f"{after['model']} needs {macs:.0%} of the arithmetic of {before['model']}, and {time:.0%} of its time "
        f"({runtimes}). {_accuracy(before, after)}"
    )
    if budget.kind is None:
        return result
    goal = getattr(budget, budget.kind)
    if budget.share is None:
        _, was, now = _main_figure(before, after)
        reached, met = was - now, was - now <= goal
    else:
        reached = {"macs": macs, "latency": time if measured else estimate}.get(budget.kind, estimate)
        met = reached <= SLACK[budget.kind] * goal
    after["budget"] = {"kind": budget.kind, "goal": goal, "reached": reached, "met": met}
    if met:
        estimated = budget.kind == "latency" and not measured
        return f"{result} It meets budget.{budget.kind}={goal:g}{', as estimated from the profile' * estimated}."
    missed = f"It misses budget.{budget.kind}={goal:g}: it reaches {reached:.3f}."
    if budget.kind == "latency" and measured:
        missed += " Timings drift on a busy machine; check with `facekit bench`, or ask for less."
    log.warning("%s", missed.replace("It", after["model"], 1))
    return f"{result} {missed}"


def judge_tuning(comparison: Comparison, model: Path, reverted: bool) -> str:
    if not (worse := comparison.worse()):
        return f"Fine-tuning did no harm. {_accuracy(*comparison.facts)} {model} is the tuned model."
    if reverted:
        return f"Fine-tuning made it worse ({worse}), so {model} is the parent. The tuned model is tuned.onnx."
    return f"Fine-tuning with masks made it worse ({worse}). {model} is the masked model."


def _main_figure(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[str, float, float]:
    if "accuracy" in after:
        return "accuracy", before["accuracy"], after["accuracy"]
    if "ap" in after:
        level = list(after["ap"])[-1]
        return f"average precision on {level} faces", before["ap"][level], after["ap"][level]
    return "", 1.0, after["agreement"]


def _accuracy(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    name, was, now = _main_figure(before, after)
    if not name:
        return f"With no labels its accuracy is unknown; its embeddings have a cosine of {now:.3f} to the parent's."
    sentence = f"Its {name} is {now:.2%}, against the parent's {was:.2%}."
    # Accuracy hides most of the damage, which shows at a strict threshold.
    rates = [x.get("all_pairs_tar_at_far") or x.get("tar_at_far") or {} for x in (before, after)]
    if far := min((far for far in rates[1] if far in rates[0] and float(far) >= 1e-4), key=float, default=None):
        sentence += (
            f" {at_rate(float(far))}, it accepts {rates[1][far]:.1%} of the same-person pairs, "
            f"against {rates[0][far]:.1%}."
        )
    return sentence


def publish(
    comparison: Comparison,
    verdict: str,
    overlap: str,
    page: Path,
    widths: Widths | None = None,
    preface: str | None = None,
) -> Comparison:
    """Write the report, and return the comparison as the terminal should show it."""
    if overlap:
        verdict += f" These scores are too good: {overlap}."
    else:
        comparison.notes.insert(2, "This run did not learn from any of those photos.")
    comparison.facts[1]["verdict"] = verdict
    if preface:
        comparison.notes.insert(0, preface)
    comparison.write(page, widths)
    comparison.notes.append(f"Report: {page}")
    return comparison
