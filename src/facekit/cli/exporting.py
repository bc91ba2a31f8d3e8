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
from facekit.core.errors import FacekitError, check_share
from facekit.core.files import MODEL, check_output
from facekit.runtime.model_file import ModelFile, named_detector
from facekit.runtime.naming import is_path
from facekit.runtime.targets import TARGETS


def export_options(parser: ArgumentParser) -> None:
    runs(parser, export, add_detector, add_aligned, add_json)
    parser.add_argument("source", metavar="MODEL", help="a checkpoint, an ONNX model, a zoo name or `mtcnn`")
    parser.add_argument("--out", required=True, metavar="FILE.onnx")
    parser.add_argument(
        "--for",
        dest="target",
        choices=TARGETS,
        help="rewrite the graph into the form that this runtime runs fastest with its default settings",
    )
    parser.add_argument("--int8", action="store_true", help="quantise, using --images")
    parser.add_argument("--images", metavar="DIR", help="faces to measure ranges, agreement and a threshold on")
    parser.add_argument(
        "--min-agreement",
        type=float,
        default=0.99,
        metavar="COSINE",
        help="to the float model (0.99); a higher one keeps more layers in floats",
    )


def export(options: Namespace) -> None:
    detector = named_detector(options.detector)
    check_output(options.out, MODEL, options.source, detector if options.int8 else None)
    if options.int8 != bool(options.images):
        raise FacekitError("--int8 and --images DIR go together")
    check_share("--min-agreement", options.min_agreement)
    pipeline = pipeline_of(options)
    model = _exported(options.source, Path(options.out).stem, options.int8)
    if options.int8:
        from facekit.jobs import quantise

        aligned = options.aligned or None
        result = quantise.run(
            model, options.images, options.out, pipeline, aligned, options.min_agreement, options.target
        )
        show(options, result.to_json(), result)
    elif options.target:
        from facekit.runtime.optimising import optimise

        optimised = optimise(model, options.target, options.threads)
        optimised.model.save(options.out)
        text = f"{optimised}\n{written(optimised.model, options.out)}"
        show(options, {"out": options.out, **optimised.to_json()}, text)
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
