"""evaluate and calibrate."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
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
from facekit.core.files import check_writable
from facekit.core.scenes import read_scenes
from facekit.evaluation import detection, verification
from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.table import Table
from facekit.runtime.naming import is_path


def evaluate_options(parser: ArgumentParser) -> None:
    runs(parser, evaluate, add_detector, add_aligned, add_json)
    parser.add_argument("--model", action="extend", nargs="+", help="one recogniser, or several to compare")
    parser.add_argument("--pairs", metavar="FILE", help="LFW's pairs.txt, a .bin set, or rows of a, b, same")
    parser.add_argument("--images", metavar="DIR", help="where the pairs' photos are, or a folder for each person")
    parser.add_argument("--labels", metavar="FILE", help="score the detector on WIDER's or RetinaFace's labels")
    parser.add_argument("--lists", metavar="DIR", help="WIDER's wider_easy_val.mat and so on; default: beside --labels")
    parser.add_argument("--flip", action="store_true", help="add each mirror image's embedding")
    parser.add_argument("--report", metavar="FILE.html", help="write a page with curves and the worst mistakes")


def evaluate(options: Namespace) -> None:
    if options.labels:
        return _evaluate_detector(options)
    if options.report:
        check_writable(options.report)
    pipelines = [pipeline_of(options, model) for model in options.model or [None]]
    models = [pipeline.embedder.model for pipeline in pipelines]
    protocol = read_protocol(options.pairs, options.images)
    results = [verification.evaluate(pipeline, protocol, options.aligned, options.flip) for pipeline in pipelines]
    if len({result.name for result in results}) < len(results):
        results = [replace(result, name=model.source) for result, model in zip(results, models, strict=True)]
    facts = [result.to_json() for result in results]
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


def _evaluate_detector(options: Namespace) -> None:
    if options.model or options.pairs or options.report or options.aligned or options.flip:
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
        "--images", required=True, metavar="DIR", help="a folder for each person, none of whom the model trained on"
    )
    parser.add_argument(
        "--far", type=float, help="false-accept rate; default: 1e-4, or the lowest that the photos support"
    )
    parser.add_argument("--out", metavar="FILE.onnx", help="default: the model's own file")


def calibrate(options: Namespace) -> None:
    pipeline = pipeline_of(options)
    model = pipeline.embedder.model
    if not options.out and not is_path(model.source):
        raise FacekitError(f"{model.source}: is not a file of yours; give --out FILE.onnx for a calibrated copy")
    out = options.out or model.source
    check_writable(out)
    result = verification.evaluate(pipeline, read_protocol(None, options.images), options.aligned)
    calibration = result.calibrate(options.far)
    model.with_card(calibration=calibration).save(out)
    tar = result.scores.tar_at(calibration.far)
    text = (
        f"Stored the threshold {calibration.threshold:.3f} in {out}. Among these "
        f"{calibration.people:,} people it accepts {calibration.far:g} of different-person pairs "
        f"and {tar:.1%} of same-person pairs."
    )
    show(options, {"threshold": calibration.threshold, "tar": tar, **asdict(calibration)}, text)
