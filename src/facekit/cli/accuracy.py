"""evaluate and calibrate."""

import logging
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import replace
from pathlib import Path

from facekit.cli.options import (
    add_aligned,
    add_detector,
    add_json,
    add_model,
    runs,
)
from facekit.cli.shared import pipeline_of, show
from facekit.core.errors import FacekitError
from facekit.core.files import MODEL, REPORT, check_output, check_writable, is_same_file
from facekit.core.scenes import read_scenes
from facekit.evaluation import detection, verification
from facekit.evaluation.deployed import deployed_figures
from facekit.evaluation.ijb import FARS, evaluate_ijb
from facekit.evaluation.ijb_layout import read_ijb
from facekit.evaluation.labelled import holds_groups, read_labelled
from facekit.evaluation.photo_calibration import PhotoCalibration, calibrate_on_photos
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.subjects import CropSource
from facekit.evaluation.table import Table, short_rate
from facekit.inference.pipeline import Pipeline
from facekit.runtime.model_file import named_detector
from facekit.runtime.naming import is_path

log = logging.getLogger(__name__)


def _add_groups(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--groups", action=BooleanOptionalAction, help="--images is group/person/photo; default: told from the faces"
    )


def _is_grouped(options: Namespace, folder: str | None, crops: CropSource) -> bool:
    if options.groups is None and folder and holds_groups(folder, crops):
        log.info("Reading %s as group/person/photo; --no-groups reads it as person/album/photo", folder)
        return True
    return bool(options.groups)


def evaluate_options(parser: ArgumentParser) -> None:
    runs(parser, evaluate, add_detector, add_aligned, add_json)
    parser.add_argument("--model", action="extend", nargs="+", help="one recogniser, or several to compare")
    parser.add_argument(
        "--pairs", metavar="FILE", help="LFW's, CALFW's or CPLFW's pairs, a .bin set, or rows of a, b, same"
    )
    parser.add_argument(
        "--images", metavar="DIR", help="where the pairs' photos are, a folder for each person, or a list"
    )
    _add_groups(parser)
    parser.add_argument("--labels", metavar="FILE", help="score the detector on WIDER's or RetinaFace's labels")
    parser.add_argument("--lists", metavar="DIR", help="WIDER's wider_easy_val.mat and so on; default: beside --labels")
    parser.add_argument("--ijb", metavar="DIR", help="IJB-B or IJB-C as InsightFace lays it out: meta/ and loose_crop/")
    parser.add_argument(
        "--flip", action=BooleanOptionalAction, help="add each mirror image's embedding; default: only for --ijb"
    )
    parser.add_argument("--report", metavar="FILE.html", help="write a page with curves and the worst mistakes")


def evaluate(options: Namespace) -> None:
    if options.labels:
        return _evaluate_detector(options)
    if options.report:
        check_output(options.report, REPORT, options.pairs, options.images)
    pipelines = [pipeline_of(options, model) for model in options.model or [None]]
    models = [pipeline.embedder.model for pipeline in pipelines]
    if options.ijb:
        return _evaluate_templates(options, pipelines)
    grouped = _is_grouped(options, options.pairs or options.images, CropSource(pipelines[0], options.aligned))
    protocol = read_protocol(options.pairs, options.images, grouped)
    results = [
        replace(verification.evaluate(pipeline, protocol, options.aligned, bool(options.flip)), name=name)
        for pipeline, name in zip(pipelines, _names(pipelines), strict=True)
    ]
    facts = [
        result.to_json() | {"at_threshold": deployed_figures(result, model.card)}
        for result, model in zip(results, models, strict=True)
    ]
    note = f"{len(protocol.same):,} pairs of {len(protocol.images):,} photos. Lower false-accept rates need more pairs."
    if options.report:
        from facekit.evaluation.report import write_report

        thresholds = [model.card.calibration.threshold if model.card.calibration else None for model in models]
        write_report(
            options.report,
            f"Evaluation on {Path(protocol.source).name}",
            Table.of(facts),
            results,
            [note],
            thresholds=thresholds,
        )
    show(options, facts[0] if len(facts) == 1 else {"models": facts}, f"{Table.of(facts)}\n\n{note}")


def _names(pipelines: list[Pipeline]) -> list[str]:
    """Those on the models' cards or, if two are alike, their files'."""
    models = [pipeline.embedder.model for pipeline in pipelines]
    distinct = len({model.card.name for model in models}) == len(models)
    return [model.card.name if distinct else model.source for model in models]


def _evaluate_templates(options: Namespace, pipelines: list[Pipeline]) -> None:
    if options.pairs or options.images or options.aligned:
        raise FacekitError("--ijb has its own photos, landmarks and pairs; leave out --pairs, --images and --aligned")
    protocol, flip, names = read_ijb(options.ijb), options.flip is not False, _names(pipelines)
    results = [replace(evaluate_ijb(x, protocol, flip), name=name) for x, name in zip(pipelines, names, strict=True)]
    facts = [result.to_json() for result in results]
    rates = [x["tar_at_far"] for x in facts]
    table = Table(names, {f"TAR at FAR {short_rate(far)}": [f"{x[far]:.2%}" for x in rates] for far in rates[0]})
    note = (
        f"{len(protocol.same):,} pairs of {facts[0]['templates']:,} templates, from {len(protocol.photos):,} photos"
        f"{' and their mirror images' * flip}."
    ) + " Lower false-accept rates need more pairs." * (len(rates[0]) < len(FARS))
    if options.report:
        from facekit.evaluation.report import write_report

        title, curves = f"Evaluation on {Path(options.ijb).resolve().name}", [(x.name, x.scores) for x in results]
        write_report(options.report, title, table, [], [note], curves=curves)
    show(options, facts[0] if len(facts) == 1 else {"models": facts}, f"{table}\n\n{note}")


def _evaluate_detector(options: Namespace) -> None:
    if options.model or options.pairs or options.ijb or options.report or options.aligned or options.flip:
        raise FacekitError("--labels scores the model in --detector; --model, --pairs and the rest are for recognisers")
    scenes = read_scenes(options.labels, options.images)
    levels = detection.by_difficulty(scenes, options.lists or detection.lists_beside(options.labels, scenes))
    options.min_score = options.min_score or detection.LEAST_SCORE
    pipeline = pipeline_of(options)
    facts = detection.score_detections(detection.all_detections(pipeline, scenes), scenes, levels)
    facts = {"model": pipeline.detector.model.card.name, **facts}
    show(options, facts, f"{Table.of([facts])}\n\n{facts['faces']:,} faces in {facts['images']:,} photos.")


def calibrate_options(parser: ArgumentParser) -> None:
    runs(parser, calibrate, add_model, add_detector, add_aligned, add_json)
    parser.add_argument(
        "--images",
        required=True,
        metavar="DIR",
        help="a folder for each person, or a list; nobody that the model trained on",
    )
    _add_groups(parser)
    parser.add_argument(
        "--far", type=float, help="false-accept rate; default: 1e-4, or the lowest that the people support"
    )
    parser.add_argument("--out", metavar="FILE.onnx", help="default: the model's own file")


def calibrate(options: Namespace) -> None:
    pipeline = pipeline_of(options)
    model = pipeline.embedder.model
    if not options.out and not is_path(model.source):
        raise FacekitError(f"{model.source}: is not a file of yours; give --out FILE.onnx for a calibrated copy")
    out = options.out or model.source
    if is_same_file(out, model.source):
        check_writable(out)
    else:
        check_output(out, MODEL, named_detector(options.detector))
    crops = CropSource(pipeline, options.aligned)
    photos, people, _ = read_labelled(options.images, _is_grouped(options, options.images, crops))
    crops.check(photos)
    found = calibrate_on_photos(pipeline.embedder, crops, photos, people, options.far, options.images)
    calibration = found.calibration
    model.with_card(calibration=calibration).save(out)
    for error in found.label_errors:
        log.warning("Not counted as different people: %s", error)
    facts = {"tar": found.tar, "label_errors": found.label_errors, "left_out": found.left_out}
    show(options, calibration.summary() | facts, _stored(found, out))


def _stored(found: PhotoCalibration, out: str) -> str:
    calibration = found.calibration
    low, high = calibration.far_range or (0, 1)
    lines = [
        f"Stored the threshold {calibration.threshold:.3f} in {out}.",
        f"Among these {calibration.people:,} people it accepts {calibration.far:g} of different-person pairs. "
        f"For other people like them, expect {low:.2g} to {high:.2g} (95% confidence).",
    ]
    if found.tar is not None:
        lines.append(f"It accepts {found.tar:.1%} of same-person pairs.")
    if found.left_out:
        lines.append(f"{found.left_out:,} photos were left out, with no face that can be judged.")
    return "\n".join(lines)
