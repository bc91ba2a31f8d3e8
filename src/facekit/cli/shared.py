"""What several commands do alike."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from facekit.core.card import RECOGNITION
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.folders import MEDIA_SUFFIXES, VIDEO_SUFFIXES, find_files, has_suffix
from facekit.core.parallel import progress
from facekit.core.sources import is_live, shown
from facekit.inference.pipeline import Pipeline
from facekit.inference.scan import Scan
from facekit.runtime.model_file import ModelFile, ModelSource


def pipeline_of(options: Namespace, model: ModelSource | None = None) -> Pipeline:
    given = vars(options)
    return Pipeline(
        model or given.get("model"),
        given.get("detector"),
        threads=options.threads,
        runtime=options.runtime,
        precision=options.precision,
        min_score=given.get("min_score"),
        quick=given.get("quick", False),
    )


def show(options: Namespace, as_json: Any, as_text: object) -> None:
    print(json.dumps(as_json) if options.json else as_text)


class Scans:
    """Streams a command's inputs. A file that fails is reported, and the rest still run."""

    def __init__(self, options: Namespace, pipeline: Pipeline, embed: bool = True, paths: Sequence[str] = ()) -> None:
        paths = paths or options.paths
        if live := next(filter(is_live, paths), None):
            raise FacekitError(f"{shown(live)}: no such file; only `detect` and `identify` follow a camera or a stream")
        self.status = 0
        self._scans = pipeline.scan(paths, embed, vars(options).get("aligned", False))
        # Lines on a terminal show the progress themselves, and a bar would cut through them.
        if "out" in options or not sys.stdout.isatty():
            files = find_files(paths, MEDIA_SUFFIXES) if sys.stderr.isatty() else []
            total = None if any(has_suffix(file, VIDEO_SUFFIXES) for file in files) else len(files)
            self._scans = iter(progress(self._scans, "Reading", total))

    def __iter__(self) -> Iterator[Scan]:
        for scan in self._scans:
            if scan.error:
                self.fail(scan.error)
            else:
                yield scan

    def fail(self, message: str) -> None:
        self.status = 2
        print(f"facekit: {message}", file=sys.stderr)


def where(face: Face) -> str:
    return "[{:.0f}, {:.0f}, {:.0f}, {:.0f}]".format(*face.box)


def written(model: ModelFile, out: str) -> str:
    if model.card.task == RECOGNITION and not (model.card.calibration or model.card.published_threshold):
        return f"Wrote {out}. It has no threshold yet: run `facekit calibrate --model {out} --images DIR`"
    return f"Wrote {out}"
