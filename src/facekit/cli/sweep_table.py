"""The table that ends a sweep of `train` or `prune`."""

from collections.abc import Mapping, Sequence
from typing import Any

from facekit.evaluation.table import Table

# Of a comparison's rows, those that say how good and how cheap a model is.
_MAIN_ROWS = ("Ten-fold", "AP,", "Cosine", "MACs", "Latency", "  runtime")


def model_figures(facts: Mapping[str, Any]) -> dict[str, str]:
    return {label.strip(): x[0] for label, x in Table.of([facts]).rows.items() if label.startswith(_MAIN_ROWS)}


def training_figures(metrics: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.4f}" for name, value in metrics.items() if name.startswith(("val/", "train/loss"))}


def sweep_table(jobs: Sequence[tuple[Sequence[str], Mapping[str, str]]]) -> Table:
    """From each job's overrides and figures: a row a job, with the overrides in which the jobs differ."""
    common = set.intersection(*(set(overrides) for overrides, _ in jobs))
    columns = list(dict.fromkeys(name for _, figures in jobs for name in figures))
    rows = {
        " ".join([str(number), *(x for x in overrides if x not in common)]): [figures.get(x, "-") for x in columns]
        for number, (overrides, figures) in enumerate(jobs)
    }
    return Table(columns, rows)
