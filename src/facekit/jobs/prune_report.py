"""The answer that every prune gives: parent against child."""

from pathlib import Path

import torch

from facekit.evaluation.comparison import Comparison
from facekit.models.row_window import skipped_rows
from facekit.network import Network
from facekit.pruning.graph.layers import trace_layers, weighted


def report(
    comparison: Comparison,
    parent: Network,
    child: Network,
    obstacles: dict[str, str],
    page: Path,
    preface: str | None = None,
) -> Comparison:
    layers = trace_layers(parent.module, parent.example)
    widths = {
        layer.name: (
            len(weighted(parent.module, layer.name).weight),
            len(weighted(child.module, layer.name).weight),
        )
        for layer in layers
        if not layer.depthwise
    }
    for facts, network in zip(comparison.facts, (parent, child), strict=True):
        weights = [weighted(network.module, layer.name).weight for layer in layers]
        facts["zero_weights"] = sum(int((weight == 0).sum()) for weight in weights) / sum(map(torch.numel, weights))
    top, bottom = skipped_rows(weighted(child.module, layers[0].name))
    if top or bottom:
        comparison.notes.append(f"It takes the same crops, and skips {top} rows at the top and {bottom} at the bottom.")
    for operator in dict.fromkeys(obstacles.values()):
        held = [name for name in obstacles if obstacles[name] == operator]
        comparison.notes.append(
            f"Left whole because of {operator}: {', '.join(held[:4])}{' and more' * (len(held) > 4)}."
        )
    if preface:
        comparison.notes.insert(0, preface)
    comparison.write(page, widths)
    comparison.notes.append(f"Report: {page}")
    return comparison
