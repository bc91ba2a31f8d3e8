"""Models side by side, for a terminal or a report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Facts = Mapping[str, Any]
HARD_KINDS = ("turned", "small", "blurred")
UNMEASURED = "unmeasured"


def _percent(value: float) -> str:
    return f"{100 * value:.2f}%"


def short_rate(far: float | str) -> str:
    return f"{float(far):.0e}".replace("e-0", "e-")


def _rates(prefix: str) -> Callable[[Mapping[str, float]], dict[str, str]]:
    return lambda tars: {
        f"{prefix} at FAR {short_rate(far)}": _percent(tar) for far, tar in tars.items() if float(far) < 0.1
    }


def _errors(figures: Facts, indent: str = "  ") -> dict[str, str]:
    gallery = figures.get("open_set") or {}
    rates = {
        "photos refused": figures["refused"],
        "same-person pairs rejected": figures["false_reject_rate"],
        "different-person pairs accepted": figures["false_accept_rate"],
        "gallery: enrolled people named": gallery.get("named"),
        "gallery: given another's name": gallery.get("misnamed"),
        "gallery: strangers named": gallery.get("strangers_named"),
    }
    # A false-accept rate is far below what two decimals show.
    return {
        f"{indent}{label}": f"{100 * x:.{4 if 'accepted' in label else 2}f}%"
        for label, x in rates.items()
        if x is not None
    }


def _deployed(figures: Facts) -> dict[str, str]:
    rows = {"At the stored threshold": f"{figures['threshold']:.3f}"} | _errors(figures)
    for group, own in figures["groups"].items():
        rows |= _errors(own, f"  {group}: ")
    return rows


def _hard_faces(figures: Facts) -> dict[str, str]:
    """The average, then each kind of hard face, by one measure."""
    kinds = {kind: figures[kind] or {} for kind in ("all", *HARD_KINDS)}
    if "ap" in kinds["all"]:
        key, name = "ap", "AP"
    elif figures["far"]:
        key, name = "tar", f"TAR at FAR {short_rate(figures['far'])}"
    else:
        return {}
    return {f"{name}, {kind} faces": _percent(x[key]) if key in x else UNMEASURED for kind, x in kinds.items()}


def _hard_agreement(figures: Facts) -> dict[str, str]:
    if "agreement" not in figures["all"]:
        return {}
    return {f"  on {x} faces": f"{figures[x]['agreement']:.3f}" if figures[x] else UNMEASURED for x in HARD_KINDS}


# A row's key is that of the facts which it shows, up to any colon.
_ROWS: dict[str, Callable[[Any], dict[str, str]]] = {
    "accuracy": lambda x: {"Ten-fold accuracy": _percent(x)},
    "accuracy_std": lambda x: {"  spread over folds": _percent(x)},
    "threshold": lambda x: {"  at threshold": f"{x:.3f}"},
    "tar_at_far": _rates("TAR"),
    "all_pairs_tar_at_far": _rates("All pairs: TAR"),
    "eer": lambda x: {"Equal error rate": _percent(x)},
    "rank1": lambda x: {"Rank-1": _percent(x)},
    "images_without_face": lambda x: {"Photos with no face": f"{x:,}"} if x else {},
    "at_threshold": _deployed,
    "ap": lambda x: {f"AP, {level} faces": _percent(value) for level, value in x.items()},
    "hard_faces": _hard_faces,
    "landmark_error": lambda x: {"Landmark error, of the face's size": _percent(x)},
    "min_score": lambda x: {"Reports faces from a score of": f"{x:.3f}"},
    "landmark_shift": lambda x: {"Landmarks from the parent's": _percent(x)},
    "agreement": lambda x: {"Cosine to the parent": f"{x:.3f}"},
    "hard_faces:agreement": _hard_agreement,
    "calibration": lambda x: {"Stored threshold": f"{x['threshold']:.3f} (FAR {x['far']:g})"},
    "macs": lambda x: {"MACs": f"{x / 1e6:,.1f} M"},
    "parameters": lambda x: {"Parameters": f"{x / 1e6:,.3f} M"},
    "zero_weights": lambda x: {"Weights that are zero": _percent(x)} if x > 0.01 else {},
    "bytes": lambda x: {"File size": f"{x / 1e6:,.2f} MB"},
    "speed_up": lambda x: {"Speed-up": f"{x:.2f}x"},
    "latency_ms": lambda x: {"Latency": f"{x:.2f} ms"},
    "runtime": lambda x: {"  runtime": x},
    "precision": lambda x: {"  precision": x},
    "threads": lambda x: {"  threads": str(x)},
}


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: dict[str, list[str]]

    @classmethod
    def of(cls, models: Sequence[Facts]) -> "Table":
        """From the dictionaries that `--json` prints."""
        rows: dict[str, list[str]] = {}
        for name, cells in _ROWS.items():
            key = name.partition(":")[0]
            for column, facts in enumerate(models):
                # For a folder, the two are the same figures.
                if facts.get(key) is None or (key == "all_pairs_tar_at_far" and facts[key] == facts["tar_at_far"]):
                    continue
                for label, cell in cells(facts[key]).items():
                    rows.setdefault(label, ["-"] * len(models))[column] = cell
        return cls([facts["model"] for facts in models], rows)

    def __str__(self) -> str:
        lines = [["", *self.columns], *([label, *cells] for label, cells in self.rows.items())]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "   ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines
        )
