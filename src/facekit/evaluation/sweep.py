"""The children of a sweep on one page: accuracy against latency, on all faces and on hard ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from facekit.core.files import PathLike
from facekit.evaluation import plots
from facekit.evaluation.hard_faces import main_measure
from facekit.evaluation.report import write_report
from facekit.evaluation.table import HARD_KINDS, Table, short_rate


@dataclass(frozen=True)
class Job:
    # The overrides in which it differs from the other jobs.
    settings: Sequence[str]
    parent: Mapping[str, Any]
    child: Mapping[str, Any]

    @property
    def series(self) -> str:
        """Jobs that differ only in their budget lie on one curve."""
        return " ".join(x for x in self.settings if not x.startswith(("budget.", "out=")))


def write_sweep(page: PathLike, jobs: Sequence[Job]) -> None:
    columns, parents = [], []
    for job in jobs:
        # One model scores differently on other photos, and then needs a column for each.
        if (parent := (job.parent["model"], job.parent["hard_faces"])) not in parents:
            parents.append(parent)
            columns.append({**job.parent, "speed_up": 1.0})
        columns.append({**job.child, "speed_up": job.parent["latency_ms"] / job.child["latency_ms"]})
    notes = [
        *(f"{job.child['model']}: {' '.join(job.settings)}" for job in jobs if job.settings),
        "Each child was timed in turns with its parent, so its speed-up holds even where the machine's speed drifted "
        "between jobs. Each also has a report of its own, beside its file.",
    ]
    write_report(page, "Accuracy against latency", Table.of(columns), [], notes, trade_off=_plot(jobs))


def _plot(jobs: Sequence[Job]) -> bytes:
    first = jobs[0].child["hard_faces"]
    key, far = main_measure(first), first.get("far")
    curves: dict[tuple[str, str], list[plots.Point]] = {}
    for job in jobs:
        before, after = job.parent["hard_faces"], job.child["hard_faces"]
        for kind in ("all", *HARD_KINDS):
            # A job on other photos may have been scored at another rate.
            if key in (after[kind] or ()) and (key != "tar" or after["far"] == far):
                scale, share = 1 if key == "agreement" else 100, job.child["latency_ms"] / job.parent["latency_ms"]
                start = plots.Point(job.parent["model"], 100, scale * before[kind].get(key, 1))
                point = plots.Point(job.child["model"], 100 * share, scale * after[kind][key])
                curves.setdefault((job.series, kind), [start]).append(point)
    names = {"ap": "Average precision, %", "tar": f"TAR at FAR {short_rate(far or 0)}, %"}
    return plots.trade_off(curves, names.get(key, "Cosine to the parent"))
