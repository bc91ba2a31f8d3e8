"""import."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from facekit.cli.options import (
    runs,
)
from facekit.cli.shared import written
from facekit.core.files import MODEL, check_output


def import_options(parser: ArgumentParser) -> None:
    runs(parser, import_file)
    parser.add_argument("source", metavar="FILE.onnx")
    parser.add_argument("--preset", required=True, help="arcface, sface, yunet or scrfd")
    parser.add_argument("--out", required=True, metavar="FILE.onnx")
    parser.add_argument("--licence", default="unknown", metavar="TEXT")
    parser.add_argument("--training-data", default="unknown", metavar="TEXT")


def import_file(options: Namespace) -> None:
    from facekit.runtime.importing import import_model

    check_output(options.out, MODEL, options.source)
    model = import_model(options.source, options.preset, options.licence, options.training_data)
    model.with_card(name=Path(options.out).stem).save(options.out)
    print(written(model, options.out))
