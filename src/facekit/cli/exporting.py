"""export. Only a checkpoint needs torch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from facekit.cli.options import (
    add_aligned,
    add_detector,
    add_json,
    runs,
)
from facekit.cli.shared import pipeline_of, show, written
from facekit.core.card import RECOGNITION
from facekit.core.errors import FacekitError
from facekit.core.files import check_model_target
from facekit.runtime.model_file import ModelFile
from facekit.runtime.naming import is_path


def export_options(parser: ArgumentParser) -> None:
    runs(parser, export, add_detector, add_aligned, add_json)
    parser.add_argument("source", metavar="CHECKPOINT", help="a checkpoint, `mtcnn` or, with --int8, a model")
    parser.add_argument("--out", required=True, metavar="FILE.onnx")
    parser.add_argument("--int8", action="store_true", help="quantise, using --images")
    parser.add_argument("--images", metavar="DIR", help="faces to measure ranges, agreement and a threshold on")
    parser.add_argument("--min-agreement", type=float, default=0.98, metavar="COSINE", help="to the float model (0.98)")


def export(options: Namespace) -> None:
    check_model_target(options.out, options.source)
    if options.int8 != bool(options.images):
        raise FacekitError("--int8 and --images DIR go together")
    model = _exported(options.source, Path(options.out).stem, options.int8)
    if options.int8 and model.card.task != RECOGNITION:
        raise FacekitError(f"{options.source}: is a detector; only recognisers are quantised")
    if options.int8:
        from facekit.jobs import quantise

        comparison = quantise.run(
            model,
            options.images,
            options.out,
            pipeline_of(options),
            options.aligned or None,
            options.min_agreement,
        )
        show(options, comparison.to_json(), comparison)
    else:
        model.save(options.out)
        show(options, {"out": options.out}, written(model, options.out))


def _exported(source: str, name: str, keep_name: bool) -> ModelFile:
    if source == "mtcnn":
        from facekit.export.mtcnn import export_mtcnn

        return export_mtcnn()
    if source.lower().endswith(".onnx") or not is_path(source):
        return ModelFile.open(source)
    from facekit.export.to_onnx import export
    from facekit.network import Network

    model = export(Network.load(source))
    return model if keep_name else model.with_card(name=name)
