"""The table that ends a sweep of `train` or `prune`."""

from collections.abc import Mapping, Sequence
from typing import Any

from facekit.evaluation.table import HARD_KINDS, Table

# Of a comparison's rows, those that say how good and how cheap a model is.
_MAIN_ROWS = ("Ten-fold", "AP, easy", "AP, medium", "AP, hard", "MACs", "Latency", "  runtime", "  precision")


def model_figures(facts: Mapping[str, Any]) -> dict[str, str]:
    cells = {label: x[0] for label, x in Table.of([facts]).rows.items()}
    # The average and the three kinds of hard face: accuracy if it is known, and otherwise agreement.
    average = next((x for x in cells if x.endswith(", all faces")), "Cosine to the parent")
    stem = "  on " if average.startswith("Cosine") else average.removesuffix("all faces")
    figures = {average.removesuffix(", all faces"): cells[average]} | {x: cells[f"{stem}{x} faces"] for x in HARD_KINDS}
    return figures | {label.strip(): cell for label, cell in cells.items() if label.startswith(_MAIN_ROWS)}


def training_figures(metrics: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.4f}" for name, value in metrics.items() if name.startswith(("val/", "train/loss"))}


def differences(overrides: Sequence[Sequence[str]]) -> list[list[str]]:
    """Of each job's overrides, those that not all jobs have."""
    common = set.intersection(*map(set, overrides))
    return [[x for x in own if x not in common] for own in overrides]


def sweep_table(jobs: Sequence[tuple[Sequence[str], Mapping[str, str]]]) -> Table:
    """From each job's overrides and figures: a row a job, with the overrides in which the jobs differ."""
    own = differences([overrides for overrides, _ in jobs])
    columns = list(dict.fromkeys(name for _, figures in jobs for name in figures))
    rows = {
        " ".join([str(number), *own[number]]): [figures.get(x, "-") for x in columns]
        for number, (_, figures) in enumerate(jobs)
    }
    return Table(columns, rows)
