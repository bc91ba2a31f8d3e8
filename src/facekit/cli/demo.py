"""demo, which needs torch only once it runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from facekit.cli.options import (
    runs,
)


def demo_options(parser: ArgumentParser) -> None:
    runs(parser, demo)
    parser.add_argument("--out", default="facekit-demo", metavar="DIR")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, as for `train`")


def demo(options: Namespace) -> None:
    from facekit.cli.hydra_bridge import config_errors
    from facekit.jobs import demo

    with config_errors():
        print(demo.run(Path(options.out), options.overrides))
