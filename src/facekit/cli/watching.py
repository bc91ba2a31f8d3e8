"""What `detect` and `identify` share: photos, videos and live sources in, rows and drawings out."""

import itertools
import math
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext

from facekit.cli.drawings import Drawings
from facekit.cli.shared import Scans
from facekit.core.errors import FacekitError
from facekit.core.folders import MEDIA_SUFFIXES, find_files
from facekit.core.parallel import progress
from facekit.core.sources import is_live, shown
from facekit.inference.drawing import Mark
from facekit.inference.pipeline import Pipeline
from facekit.inference.scan import Scan
from facekit.inference.video import is_video, scan_frames

# Prints each scan, and says what to draw on it.
Report = Callable[[Iterable[Scan]], Iterator[tuple[Scan, list[Mark]]]]


def add_sources(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="SOURCE", help="photos, videos or folders; or one camera's index or stream's URL"
    )
    parser.add_argument("--draw", metavar="DIR", help="write annotated copies here")
    parser.add_argument("--seconds", type=float, default=math.inf, metavar="S", help="stop each video after this long")


class Watch:
    """Checks a command's sources and outputs when it is made, and then runs through them."""

    def __init__(self, options: Namespace, frames_as_pictures: bool = False) -> None:
        if not options.seconds > 0:
            raise FacekitError(f"--seconds is {options.seconds:g}; it must be above 0")
        self._options, self._status = options, 0
        self._sources = find_files(options.paths, MEDIA_SUFFIXES)
        if len(self._sources) > 1 and (live := next(filter(is_live, self._sources), None)):
            raise FacekitError(f"{shown(live)}: no such file; a camera or a stream must be the only source")
        self._aligned = vars(options).get("aligned")
        self._drawings = options.draw and Drawings(options.draw, options.paths, self._sources, frames_as_pictures)

    def run(
        self,
        pipeline: Pipeline,
        embed: bool,
        report: Report,
        after_video: Callable[[], None] = lambda: None,
    ) -> int:
        """Returns the exit status."""
        # Now, so that a bad model is one error and not one for each video.
        _ = self._aligned or pipeline.detector
        for videos, group in itertools.groupby(self._sources, is_video):
            if not videos:
                self._photos(list(group), pipeline, embed, report)
                continue
            for source in group:
                try:
                    self._video(source, pipeline, embed, report)
                except FacekitError as error:
                    self._fail(error)
                finally:
                    after_video()
        return self._status

    def _photos(self, paths: list[str], pipeline: Pipeline, embed: bool, report: Report) -> None:
        scans = Scans(self._options, pipeline, embed, paths)
        for scan, marks in report(scans):
            if self._drawings:
                self._drawings.photo(scan.path, marks)
        self._status |= scans.status

    def _video(self, source: str, pipeline: Pipeline, embed: bool, report: Report) -> None:
        if self._aligned:
            raise FacekitError(f"{shown(source)}: is a video, and --aligned is for crops")
        stop: BaseException | None = None
        with (
            self._drawings.video(source) if self._drawings else nullcontext() as draw,
            closing(scan_frames(source, pipeline, embed, self._options.seconds)) as frames,
        ):
            try:
                for scan, frame in frames if sys.stdout.isatty() else progress(frames, os.path.basename(shown(source))):
                    ((_, marks),) = report([scan])
                    if frame.timestamp:
                        sys.stdout.flush()
                    if draw:
                        draw(frame, marks)
            except FacekitError as error:
                # What could be read is still drawn.
                self._fail(error)
            except (KeyboardInterrupt, BrokenPipeError) as error:
                if not is_live(source):
                    raise
                # That is how watching a camera ends, so its drawing is kept.
                stop = error
        if stop:
            raise stop

    def _fail(self, error: FacekitError) -> None:
        self._status = 2
        print(f"facekit: {error}", file=sys.stderr)
