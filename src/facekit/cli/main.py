"""Parses the command line. A command's code is imported only when it runs, so `--help` is instant."""

import importlib
import io
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence

from facekit.cli.parser import build_parser
from facekit.core.errors import FacekitError, first_line
from facekit.core.sources import shown

HYDRA_COMMANDS = ("train", "prune")
_TRAIN_EXTRA = {
    "torch",
    "pytorch_lightning",
    "timm",
    "hydra",
    "omegaconf",
    "albumentations",
    "facenet_pytorch",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    logger = logging.getLogger("facekit")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name need not be valid text.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Our messages name the cause; theirs would only add lines.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # facekit has its own limit on pixels.
    warnings.filterwarnings("ignore", message="Image size")
    _stop_cleanly_on_signals()
    try:
        if arguments and arguments[0] in HYDRA_COMMANDS:
            return importlib.import_module("facekit.cli.hydra_bridge").run(arguments[0], arguments[1:])
        options = build_parser(arguments[0] if arguments else None).parse_args(arguments)
        return options.handler(options) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again while flushing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except Exception as error:  # Python's own exit status, 1, would read as "different people".
        if os.environ.get("FACEKIT_DEBUG"):
            raise
        print(f"facekit: {_without_passwords(_describe(error), arguments)}", file=sys.stderr)
        return 2


def _stop_cleanly_on_signals() -> None:
    """So that `kill` and a closed terminal also remove temporary files, some of which hold faces."""

    def hang_up(*_: object) -> None:
        # The shell and the terminal each send one, and the second must not cut the cleaning short.
        signal.signal(signal.SIGHUP, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under `nohup` it stays ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, hang_up)


def _without_passwords(message: str, arguments: list[str]) -> str:
    """A URL in the wrong place is quoted by whatever took it for a file or an option's value."""
    for argument in arguments:
        url = re.sub(r"^[-\w.+]+=", "", argument)
        for form in (url, repr(url)[1:-1], os.path.normpath(url)):
            message = message.replace(form, shown(form))
    return message


def _describe(error: Exception) -> str:
    if isinstance(error, FacekitError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and (error.name or "").split(".")[0] in _TRAIN_EXTRA:
        return 'this needs the `train` extra: run `pip install ".[train]"` in facekit\'s checkout'
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"unexpected {type(error).__name__}: {first_line(error)} (FACEKIT_DEBUG=1 shows where)"
