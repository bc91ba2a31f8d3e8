"""The reports' figures, as PNG files."""

import io
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from facekit.evaluation.metrics import MIN_FALSE_ACCEPTS, Scores
from facekit.evaluation.verification import Evaluation

BLUE, ORANGE, GREY = "#2563eb", "#ea580c", "#cbd5e1"
FACE_COLOURS = {"all": "black", "turned": ORANGE, "small": BLUE, "blurred": "#16a34a"}


class Point(NamedTuple):
    model: str
    # As a percentage of the parent's.
    latency: float
    accuracy: float


def _text(name: str) -> str:
    # Between dollar signs, matplotlib would read a name as a formula.
    return name.replace("$", r"\$")


def _axes(width: float, height: float) -> Axes:
    axes = Figure((width, height), dpi=130, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _png(axes: Axes) -> bytes:
    figure, content = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(content, format="png")
    return content.getvalue()


def roc(curves: Sequence[tuple[str, Scores]]) -> bytes:
    axes = _axes(7, 3.6)
    for _, scores in curves:
        fars = np.geomspace(min(MIN_FALSE_ACCEPTS / len(scores.impostor), 0.1), 1, 120)
        axes.semilogx(fars, [100 * scores.tar_at(far) for far in fars])
    axes.set(xlabel="False-accept rate", ylabel="True-accept rate, %")
    axes.grid(alpha=0.3)
    axes.legend([_text(name) for name, _ in curves], loc="lower right", frameon=False)
    return _png(axes)


def histogram(result: Evaluation, threshold: float) -> bytes:
    axes, scores = _axes(4.6, 2.8), result.scores
    edges = np.linspace(min(scores.impostor[0], scores.genuine[0], threshold) - 0.01, 1.001, 61, dtype=np.float32)
    for values, label, colour in (
        (scores.impostor, "Different people", ORANGE),
        (scores.genuine, "Same person", BLUE),
    ):
        axes.stairs(
            100 * np.diff(np.searchsorted(values, edges)) / len(values),
            edges,
            fill=True,
            alpha=0.6,
            color=colour,
            label=label,
        )
    axes.axvline(threshold, color="black", linestyle="--", linewidth=1, label="Threshold")
    axes.set(xlabel="Cosine similarity", ylabel="Pairs, %", title=_text(result.name))
    axes.legend(frameon=False, fontsize=8)
    return _png(axes)


def trade_off(curves: Mapping[tuple[str, str], Sequence[Point]], measure: str) -> bytes:
    """A curve for each series of jobs and kind of face."""
    axes = _axes(8, 4.2)
    markers = dict(zip(dict.fromkeys(series for series, _ in curves), itertools.cycle("osD^vPX*")))
    for (series, kind), points in curves.items():
        _, latencies, accuracies = zip(*sorted(points, key=lambda point: point.latency), strict=True)
        axes.plot(latencies, accuracies, color=FACE_COLOURS[kind], marker=markers[series], linewidth=1.2)
    for point in dict.fromkeys(x for (_, kind), points in curves.items() if kind == "all" for x in points):
        axes.annotate(_text(point.model), point[1:], (0, 6), textcoords="offset points", ha="center", fontsize=8)
    keys = {f"{kind.capitalize()} faces": Line2D([], [], color=FACE_COLOURS[kind]) for _, kind in curves}
    keys |= {_text(x): Line2D([], [], color="grey", linestyle="", marker=y) for x, y in markers.items() if x}
    axes.legend(keys.values(), keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    axes.set(xlabel="Latency, % of the parent's", ylabel=measure)
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    return _png(axes)


def channels(widths: Mapping[str, tuple[int, int]]) -> bytes:
    """`widths` gives each layer's channels before and after."""
    axes = _axes(7, 0.8 + 0.17 * len(widths))
    before, after = zip(*widths.values(), strict=True)
    rows = np.arange(len(widths))
    whole = axes.barh(rows, before, color=GREY, label="Before")
    axes.barh(rows, after, color=BLUE, label="Kept")
    axes.bar_label(whole, [f" {kept} of {width}" for width, kept in widths.values()], fontsize=7)
    axes.set_yticks(rows, [_text(name) for name in widths], fontsize=7)
    axes.set(xlabel="Channels", ylim=(len(widths) - 0.4, -0.6), xlim=(0, 1.15 * max(before)))
    axes.legend(frameon=False, loc="upper right")
    return _png(axes)
