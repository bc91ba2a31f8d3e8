"""Every command's options. It imports nothing heavy."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from facekit.core.errors import FacekitError

Options = Callable[[argparse.ArgumentParser], object]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FacekitError(f"{message} (see `{self.prog} --help`)")


def _compute(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: every core")
    parser.add_argument("--runtime", help="openvino, onnxruntime or cuda; default: the fastest here")
    parser.add_argument("--precision", help="fp32, bf16 or int8; default: the fastest that keeps the outputs")


def _model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a file, a zoo name or hf:owner/repo; default: $FACEKIT_MODEL, else sface")


def _detector(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--detector", metavar="MODEL", help="default: $FACEKIT_DETECTOR, else yunet")
    parser.add_argument("--min-score", type=float, metavar="S", help="the least detection score, from 0 to 1")
    parser.add_argument(
        "--quick", action="store_true", help="look no closer than 640 pixels across, which misses tiny faces"
    )
    _compute(parser)


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write only JSON to stdout")


def _aligned(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--aligned", action="store_true", help="the images are aligned crops: do not detect")


def _paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="photos, videos or folders")


def _gallery(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("gallery", metavar="GALLERY", help="the gallery's file")


def _command(
    commands: "argparse._SubParsersAction[_Parser]", name: str, handler: str, does: str, *shared: Options
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=does, description=f"{does[0].upper()}{does[1:]}.")
    parser.set_defaults(handler=handler)
    for add in shared:
        add(parser)
    return parser


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="facekit",
        description="Train, prune and run face models.",
        epilog="Exit status: 0 done or same person, 1 different people, 2 an error.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_making(commands)
    _add_recognising(commands)
    _add_measuring(commands)
    _add_zoo(commands)
    return parser


def _add_making(commands: "argparse._SubParsersAction[_Parser]") -> None:
    demo = _command(commands, "demo", "making:demo", "train, prune, export and verify on bundled faces")
    demo.add_argument("--out", default="facekit-demo", metavar="DIR")
    demo.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, as for `train`")

    prepare = _command(commands, "prepare", "making:prepare", "align a folder of photos", _detector, _json)
    prepare.add_argument("photos", metavar="PHOTOS")
    prepare.add_argument("out", metavar="OUT")

    # Hydra parses these two.
    _command(commands, "train", "", "train a recogniser or a detector: data.root=DIR [backbone=NAME] [pruning=NAME]")
    _command(commands, "prune", "", "make a model smaller: model=MODEL data.root=DIR out=FILE.onnx")

    export = _command(
        commands, "export", "making:export", "write one ONNX file with its card", _detector, _aligned, _json
    )
    export.add_argument("source", metavar="CHECKPOINT", help="a checkpoint, `mtcnn` or, with --int8, a model")
    export.add_argument("--out", required=True, metavar="FILE.onnx")
    export.add_argument("--int8", action="store_true", help="quantise, using --images")
    export.add_argument("--images", metavar="DIR", help="faces to measure ranges, agreement and a threshold on")
    export.add_argument("--min-agreement", type=float, default=0.98, metavar="COSINE", help="to the float model (0.98)")

    imported = _command(commands, "import", "making:import_file", "give another project's ONNX file a card")
    imported.add_argument("source", metavar="FILE.onnx")
    imported.add_argument("--preset", required=True, help="arcface, sface, yunet or scrfd")
    imported.add_argument("--out", required=True, metavar="FILE.onnx")
    imported.add_argument("--licence", default="unknown", metavar="TEXT")
    imported.add_argument("--training-data", default="unknown", metavar="TEXT")


def _add_recognising(commands: "argparse._SubParsersAction[_Parser]") -> None:
    detect = _command(commands, "detect", "faces:detect", "find faces", _paths, _detector, _json)
    detect.add_argument("--draw", metavar="DIR", help="write annotated pictures here")

    embed = _command(commands, "embed", "faces:embed", "embed every face", _paths, _model, _detector, _aligned, _json)
    embed.add_argument("--out", required=True, metavar="FILE.npz")

    verify = _command(
        commands,
        "verify",
        "faces:verify",
        "say whether two photos show one person",
        _model,
        _detector,
        _aligned,
        _json,
    )
    verify.add_argument("a", metavar="A")
    verify.add_argument("b", metavar="B")
    verify.add_argument("--threshold", type=float, help="default: the one in the model's card")

    enroll = _command(
        commands,
        "enroll",
        "gallery:enroll",
        "add people to a gallery",
        _gallery,
        _model,
        _detector,
        _aligned,
        _json,
    )
    enroll.add_argument("paths", nargs="+", metavar="PATH", help="photos or folders; a photo's folder names its person")
    enroll.add_argument("--name", help="the person in all of the photos")
    enroll.add_argument("--replace", action="store_true", help="drop these people's earlier photos")

    identify = _command(
        commands,
        "identify",
        "gallery:identify",
        "name the faces in photos",
        _gallery,
        _paths,
        _model,
        _detector,
        _aligned,
        _json,
    )
    identify.add_argument(
        "--far", type=float, default=0.01, help="the share of strangers that may be given a name (0.01)"
    )

    actions = _command(commands, "gallery", "", "list or remove people, or move to another model").add_subparsers(
        required=True, metavar="ACTION", parser_class=_Parser
    )
    _command(actions, "list", "gallery:list_people", "list the people", _gallery, _json)
    _command(actions, "remove", "gallery:remove", "erase people", _gallery).add_argument(
        "names", nargs="+", metavar="NAME"
    )
    migrate = _command(
        actions,
        "migrate",
        "gallery:migrate",
        "embed every photo again with --model",
        _gallery,
        _model,
        _detector,
    )
    migrate.add_argument("--photos", metavar="DIR", help="where to look for photos that have moved")


def _add_measuring(commands: "argparse._SubParsersAction[_Parser]") -> None:
    evaluate = _command(commands, "evaluate", "measuring:evaluate", "measure accuracy", _detector, _aligned, _json)
    evaluate.add_argument("--model", action="extend", nargs="+", help="one recogniser, or several to compare")
    evaluate.add_argument("--pairs", metavar="FILE", help="LFW's pairs.txt, a .bin set, or rows of a, b, same")
    evaluate.add_argument("--images", metavar="DIR", help="where the pairs' photos are, or a folder for each person")
    evaluate.add_argument("--labels", metavar="FILE", help="score the detector on WIDER's or RetinaFace's labels")
    evaluate.add_argument(
        "--lists", metavar="DIR", help="WIDER's wider_easy_val.mat and so on; default: beside --labels"
    )
    evaluate.add_argument("--flip", action="store_true", help="add each mirror image's embedding")
    evaluate.add_argument("--report", metavar="FILE.html", help="write a page with curves and the worst mistakes")

    calibrate = _command(
        commands,
        "calibrate",
        "measuring:calibrate",
        "store a threshold in a model's card",
        _model,
        _detector,
        _aligned,
        _json,
    )
    calibrate.add_argument(
        "--images",
        required=True,
        metavar="DIR",
        help="a folder for each person, none of whom the model trained on",
    )
    calibrate.add_argument(
        "--far", type=float, help="false-accept rate; default: 1e-4, or the lowest that the photos support"
    )

    calibrate.add_argument("--out", metavar="FILE.onnx", help="default: the model's own file")

    bench = _command(
        commands,
        "bench",
        "measuring:bench",
        "measure a model's latency on this machine",
        _model,
        _compute,
        _json,
    )
    bench.add_argument("--profile", metavar="FILE", help="write each layer's time, for `prune profile=FILE`")


def _add_zoo(commands: "argparse._SubParsersAction[_Parser]") -> None:
    actions = _command(commands, "zoo", "", "list, download and publish models").add_subparsers(
        required=True, metavar="ACTION", parser_class=_Parser
    )
    _command(actions, "list", "zoo:list_models", "list the models, with their terms", _json)
    info = _command(actions, "info", "zoo:info", "describe a model", _json)
    pull = _command(actions, "pull", "zoo:pull", "download a model, or its newest version", _json)
    push = _command(actions, "push", "zoo:push", "publish a model with a page that describes it", _json)
    for action in (info, pull, push):
        action.add_argument("model", metavar="MODEL", help="a zoo name, hf:owner/repo or a file")
    pull.add_argument("--out", metavar="FILE.onnx", help="also write it here, with its card")
    push.add_argument("target", metavar="TARGET", help="hf:owner/repo, or a folder for FACEKIT_ZOO")
    push.add_argument("--name", help="its name in a folder's catalogue; default: the one in its card")
    push.add_argument("--public", action="store_true", help="allow a public repository; a new one is else private")
    push.add_argument("--replace", action="store_true", help="overwrite a model that is already there")
