"""serve."""

import importlib.util
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

import numpy as np

from facekit.cli.options import add_detector, add_json, add_model, runs
from facekit.cli.shared import pipeline_of, show
from facekit.core.errors import FacekitError
from facekit.gallery.gallery import Gallery
from facekit.inference.matching import DEFAULT_FAR
from facekit.inference.pipeline import Pipeline
from facekit.server.limits import Limits

_EXTRA = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")


def serve_options(parser: ArgumentParser) -> None:
    runs(parser, serve, add_model, add_detector, add_json)
    parser.add_argument("gallery", nargs="?", metavar="GALLERY", help="made if it is missing; without one, no names")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one (8000)")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a further host name that clients use"
    )
    parser.add_argument(
        "--far", type=float, default=DEFAULT_FAR, help="the share of strangers that may be given a name (%(default)s)"
    )
    for name, kind, default, what in (
        ("megabytes", float, Limits.body_megabytes, "in a request"),
        ("megapixels", float, Limits.megapixels, "in a photo"),
        ("queue", int, Limits.queue, "requests in hand"),
    ):
        parser.add_argument(f"--max-{name}", type=kind, default=default, metavar="N", help=f"{what} (%(default)s)")
    parser.epilog = (
        "Any address or name but loopback needs a token in $FACEKIT_TOKEN. "
        "If $FACEKIT_ADMIN_TOKEN is set, only that token may change the gallery."
    )


def serve(options: Namespace) -> None:
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise FacekitError('this needs the `serve` extra: run `pip install ".[serve]"` in facekit\'s checkout')
    from facekit.server.access import ADMIN_TOKEN, TOKEN, Access
    from facekit.server.app import create_app
    from facekit.server.listening import bind, serve_until_stopped, url_of

    access = Access(options.host, tuple(options.allow_host), os.environ.get(TOKEN), os.environ.get(ADMIN_TOKEN))
    limits = Limits(options.max_megabytes, options.max_megapixels, options.max_queue)
    with ExitStack() as stack:
        listener = stack.enter_context(bind(options.host, options.port))
        pipeline = pipeline_of(options).workers
        _warm_up(pipeline)
        gallery, serving = None, pipeline.embedder.model.card.name
        if options.gallery:
            model = pipeline.embedder.model
            if not (model.card.calibration or os.path.exists(options.gallery)):
                raise FacekitError(model.card.lack_of_calibration(model.source))
            gallery = stack.enter_context(Gallery(options.gallery, pipeline, far=options.far))
            # This also reads the gallery into memory, and refuses one of another model.
            print(gallery.describe_threshold(), file=sys.stderr)
            serving = f"{options.gallery} with {serving}"
        app = create_app(pipeline, gallery, access, limits)
        listener.listen()
        show(options, {"url": url_of(listener)}, f"Serving {serving} at {url_of(listener)}")
        sys.stdout.flush()
        serve_until_stopped(app, listener)


def _warm_up(pipeline: Pipeline) -> None:
    """Compile both models, so that the first request is as quick as the rest."""
    blank = np.zeros((1, *pipeline.embedder.size, 3), np.uint8)
    pipeline.detect(blank[0])
    pipeline.embedder.embed(blank)
