"""The table of commands. A command's file is imported only when that command is named, so `--help` is instant."""

import argparse
import importlib
from typing import NoReturn

from facekit.core.errors import FacekitError

# Each command's file, in which `NAME_options` adds its options, and what it does. Hydra parses those with no file.
COMMANDS = {
    "demo": ("demo", "train, prune, export and verify on bundled faces"),
    "prepare": ("prepare", "align a folder of photos"),
    "train": (None, "train a recogniser or a detector: data.root=DIR [backbone=NAME] [pruning=NAME]"),
    "prune": (None, "make a model smaller: model=MODEL data.root=DIR out=FILE.onnx"),
    "export": ("exporting", "write one ONNX file with its card"),
    "import": ("importing", "give another project's ONNX file a card"),
    "detect": ("faces", "find faces"),
    "embed": ("faces", "embed every face"),
    "verify": ("verify", "say whether two photos show one person"),
    "enroll": ("gallery", "add people to a gallery"),
    "identify": ("identify", "name the faces in photos"),
    "gallery": ("gallery", "list or remove people, or move to another model"),
    "cluster": ("cluster", "group unlabelled faces by person"),
    "audit": ("audit", "find duplicates, wrong labels and unusable faces in a set"),
    "serve": ("serve", "detect, verify, identify and enrol over HTTP"),
    "evaluate": ("accuracy", "measure accuracy"),
    "calibrate": ("accuracy", "store a threshold in a model's card"),
    "bench": ("bench", "measure a model's latency on this machine"),
    "zoo": ("zoo", "list, download and publish models"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FacekitError(f"{message} (see `{self.prog} --help`)")


def add_command(commands: "argparse._SubParsersAction", name: str, does: str) -> argparse.ArgumentParser:
    return commands.add_parser(name, help=does, description=f"{does[0].upper()}{does[1:]}.")


def build_parser(wanted: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="facekit",
        description="Train, prune and run face models.",
        epilog="Exit status: 0 done or same person, 1 different people, 2 an error.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (file, does) in COMMANDS.items():
        command = add_command(commands, name, does)
        if name == wanted and file:
            getattr(importlib.import_module(f"facekit.cli.{file}"), f"{name}_options")(command)
    return parser
