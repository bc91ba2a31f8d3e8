"""One self-contained HTML page for evaluations, prunes and the demo."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from facekit.core.files import PathLike
from facekit.core.image import LazyPhoto, encode_image, resize
from facekit.evaluation import plots
from facekit.evaluation.metrics import Scores
from facekit.evaluation.pages import write_page
from facekit.evaluation.table import Table
from facekit.evaluation.terms import at_rate, terms_in
from facekit.evaluation.verification import Evaluation

EXAMPLES = 4
THUMBNAIL_SIDE = 112


def write_report(
    path: PathLike,
    title: str,
    table: Table,
    results: Sequence[Evaluation],
    notes: Sequence[str] = (),
    widths: Mapping[str, tuple[int, int]] | None = None,
    thresholds: Sequence[float | None] = (),
    pictures: Sequence[Sequence[tuple[str, bytes]]] = (),
    verdict: str = "",
    hard_examples: Mapping[str, Sequence[bytes]] | None = None,
    trade_off: bytes | None = None,
    curves: Sequence[tuple[str, Scores]] = (),
) -> None:
    """`thresholds` are the models' own. Without one, the pictures use the threshold that is best on these pairs."""
    models, curves = [], curves or [(result.name, result.scores) for result in results]
    for index, result in enumerate(results):
        stored = thresholds[index] if thresholds else None
        threshold = stored or result.threshold
        models.append(
            {
                "name": result.name,
                "threshold": threshold,
                "stored": bool(stored),
                "histogram": _url(plots.histogram(result, threshold)),
                "examples": _examples(result, threshold),
            }
        )
    write_page(
        path,
        "report.html",
        title=title,
        verdict=verdict or _verdict(results),
        terms=terms_in(table),
        table=table,
        notes=notes,
        models=models,
        pictures=[[(caption, _url(jpeg, "jpeg")) for caption, jpeg in row] for row in pictures],
        hard={heading: [_url(jpeg, "jpeg") for jpeg in row] for heading, row in (hard_examples or {}).items()},
        trade_off=trade_off and _url(trade_off),
        roc=curves and _url(plots.roc(curves)),
        channels=widths and _url(plots.channels(widths)),
    )


def _verdict(results: Sequence[Evaluation]) -> str:
    sentences = []
    for result in sorted(results, key=lambda result: -result.accuracy):
        sentences.append(f"{result.name} decides {result.accuracy:.2%} of the test pairs rightly.")
        if far := next((far for far in (1e-4, 1e-3, 1e-2, 1e-1) if result.scores.supports(far)), None):
            sentences.append(f"{at_rate(far)}, it accepts {result.scores.tar_at(far):.1%} of the same-person pairs.")
    return " ".join(sentences)


def _url(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _examples(result: Evaluation, threshold: float) -> dict[str, list[dict[str, Any]]]:
    def describe(a: int, b: int, score: float, same: bool) -> dict[str, Any]:
        accepted = score >= threshold
        right, wrong = ("accepted", "false accept") if accepted else ("rejected", "false reject")
        photos = [LazyPhoto(result.protocol.images[index]) for index in (a, b)]
        return {
            "photos": [(photo.name, _thumbnail(photo)) for photo in photos],
            "score": score,
            "verdict": right if accepted == same else wrong,
            "wrong": accepted != same,
        }

    return {
        heading: [describe(*pair, same) for pair in result.worst_pairs(same, EXAMPLES)]
        for heading, same in (("Different people who scored highest", False), ("Same person, scored lowest", True))
    }


def _thumbnail(photo: LazyPhoto) -> str:
    scale = THUMBNAIL_SIDE / max(photo.width, photo.height)
    small = resize(photo.pixels(scale)[0], max(1, round(photo.width * scale)), max(1, round(photo.height * scale)))
    return _url(encode_image(small, "thumbnail.jpg"), "jpeg")
