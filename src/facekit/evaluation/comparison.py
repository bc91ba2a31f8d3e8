"""A child against its parent: what a prune or a quantisation cost."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from facekit.core.files import PathLike, write_bytes
from facekit.core.image import encode_image
from facekit.evaluation.hard_faces import SMALL_SIDE, hard_figures, hard_sets, loss_in_words
from facekit.evaluation.impostors import people_for
from facekit.evaluation.latency import measure_costs
from facekit.evaluation.protocols import PairSet, Unseen, images_of
from facekit.evaluation.table import Table
from facekit.evaluation.verification import Evaluation
from facekit.inference.embedder import Embedder
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile

EXAMPLES = 8


@dataclass(frozen=True)
class Comparison:
    # For each model, its figures as JSON.
    facts: list[dict[str, Any]]
    results: list[Evaluation]
    notes: list[str]
    # Rows of captions and JPEG files.
    pictures: Sequence[Sequence[tuple[str, bytes]]] = ()
    # JPEG files of hard faces, under a heading for each kind.
    hard_examples: Mapping[str, Sequence[bytes]] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([str(Table.of(self.facts)), "", self.verdict, *self.notes])

    @property
    def verdict(self) -> str:
        """The job's own, if it gave one, and the loss on hard faces."""
        hard = loss_in_words(*(facts["hard_faces"] for facts in self.facts))
        return f"{self.facts[1].get('verdict', '')} {hard}".strip()

    def to_json(self) -> dict[str, Any]:
        return {"parent": self.facts[0], "child": self.facts[1]}

    def worse(self) -> str:
        """Each figure on which the child is behind, in words. Empty if there is none."""
        before, after = self.facts
        figures = [
            ("accuracy", 1, before.get("accuracy"), after.get("accuracy")),
            ("equal error rate", -1, before.get("eer"), after.get("eer")),
            *((f"AP on {level} faces", 1, before["ap"][level], x) for level, x in after.get("ap", {}).items()),
        ]
        return ", ".join(
            f"{label} {a:.2%} to {b:.2%}"
            for label, sign, a, b in figures
            if a is not None and b is not None and sign * b < sign * a
        )

    def write(self, page: PathLike, widths: Mapping[str, tuple[int, int]] | None = None) -> None:
        """The page, and the same figures as JSON beside it."""
        from facekit.evaluation.report import write_report

        thresholds = [facts.get("calibration") and facts["calibration"]["threshold"] for facts in self.facts]
        title = f"{self.facts[1]['model']} against {self.facts[0]['model']}"
        write_report(
            page,
            title,
            Table.of(self.facts),
            self.results,
            self.notes,
            widths,
            thresholds,
            self.pictures,
            self.verdict,
            self.hard_examples,
        )
        record = self.to_json() | {"channels": widths, "notes": self.notes}
        write_bytes(Path(page).with_suffix(".json"), json.dumps(record, indent=1).encode())


def speed_note(before: dict[str, Any], after: dict[str, Any]) -> str:
    return (
        f"{after['model']} has {after['macs'] / before['macs']:.0%} of the MACs and runs "
        f"{before['latency_ms'] / after['latency_ms']:.2f}x as fast on {after['cpu']}: "
        f"{_timing(after)}, against {_timing(before)}."
    )


def _timing(facts: dict[str, Any]) -> str:
    return f"{facts['latency_ms']:.2f} ms in {facts['runtime']} {facts['precision']}"


def compare(parent: ModelFile, child: ModelFile, unseen: Unseen, compute: Compute) -> Comparison:
    """`unseen` holds aligned crops that neither training nor calibration used, with labels or without."""
    models = [parent, child]
    images = images_of(unseen)
    embedders = [Embedder(parent, compute.without_int8()), Embedder(child, compute)]
    embeddings = [embedder.embed_all(images) for embedder in embedders]
    facts, results = [], []
    for model, rows, cost in zip(models, embeddings, measure_costs(models, compute, first_is_parent=True), strict=True):
        stored = model.card.calibration
        facts.append(
            {
                "model": model.card.name,
                **asdict(cost),
                "calibration": stored and {"threshold": stored.threshold, "far": stored.far},
            }
        )
        if isinstance(unseen, PairSet):
            results.append(Evaluation(model.card.name, unseen, rows))
            facts[-1] |= results[-1].to_json()
    sets = hard_sets(unseen, embedders[0].size)
    for own, figures in zip(facts, hard_figures(sets, embedders, embeddings, results), strict=True):
        own["hard_faces"] = figures
    facts[1]["agreement"] = facts[1]["hard_faces"]["all"]["agreement"]
    notes = [speed_note(*facts)]
    if not results:
        notes.append(
            f"Accuracy was not measured: that takes labelled photos, several a person. "
            f"Agreement is on {len(images):,} photos."
        )
    else:
        notes.append(f"Accuracy is over {len(images):,} photos from {results[0].protocol.source}.")
        if not results[0].scores.supports(1e-4):
            notes.append(
                "They give too few pairs to measure TAR at FAR 1e-4, which takes about 250 photos of known people."
            )
    if child.card.calibration is None:
        far = parent.card.calibration.far if parent.card.calibration else None
        need = (
            f"its parent's false-accept rate of {far:g} takes {people_for(far):,} people"
            if far
            else "that takes labelled people"
        )
        notes.append(
            f"{child.card.name} has no threshold, since {need} that were set aside: run `facekit calibrate` on it."
        )
    headings = {
        "turned": "The {} most turned faces",
        "small": f"Copies of {{}} other faces, shrunk to {SMALL_SIDE} pixels",
        "blurred": "Blurred copies of the same {}",
    }
    examples = {
        headings[kind].format(len(hard.crops)): [
            encode_image(crop, "crop.jpg") for crop in hard.crops[:: len(hard.crops) // EXAMPLES][:EXAMPLES]
        ]
        for kind, hard in sets.items()
    }
    return Comparison(facts, results, notes, hard_examples=examples)
