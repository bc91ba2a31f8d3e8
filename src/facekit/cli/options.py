"""Options that several commands take."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable


def runs(
    parser: ArgumentParser, handler: Callable[[Namespace], int | None], *shared: Callable[[ArgumentParser], None]
) -> ArgumentParser:
    """Give a command its handler, and some of the options below."""
    parser.set_defaults(handler=handler)
    for add in shared:
        add(parser)
    return parser


def add_compute(parser: ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: every core")
    parser.add_argument("--runtime", help="openvino, onnxruntime or cuda; default: the fastest here")
    parser.add_argument("--precision", help="fp32, bf16 or int8; default: the fastest that keeps the outputs")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help="a file, a zoo name or hf:owner/repo; default: $FACEKIT_MODEL, else sface")


def add_detector(parser: ArgumentParser) -> None:
    parser.add_argument("--detector", metavar="MODEL", help="default: $FACEKIT_DETECTOR, else yunet")
    parser.add_argument("--min-score", type=float, metavar="S", help="the least detection score, from 0 to 1")
    parser.add_argument(
        "--quick", action="store_true", help="look no closer than 640 pixels across, which misses tiny faces"
    )
    add_compute(parser)


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write only JSON to stdout")


def add_aligned(parser: ArgumentParser) -> None:
    parser.add_argument("--aligned", action="store_true", help="the images are aligned crops: do not detect")


def add_paths(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="photos, videos or folders")


def add_gallery(parser: ArgumentParser) -> None:
    parser.add_argument("gallery", metavar="GALLERY", help="the gallery's file")
