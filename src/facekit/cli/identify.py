"""identify."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from facekit.cli.options import add_aligned, add_detector, add_gallery, add_json, add_model, runs
from facekit.cli.shared import pipeline_of, show, where
from facekit.cli.watching import Watch, add_sources
from facekit.core.face import Face
from facekit.gallery.events import Event, Events
from facekit.gallery.gallery import Gallery
from facekit.inference.drawing import AMBER, GREEN, GREY, Mark
from facekit.inference.matching import Match
from facekit.inference.scan import Scan, moment_text


def identify_options(parser: ArgumentParser) -> None:
    runs(parser, identify, add_gallery, add_sources, add_model, add_detector, add_aligned, add_json)
    parser.add_argument(
        "--far", type=float, default=0.01, help="the share of strangers that may be given a name (0.01)"
    )
    parser.add_argument("--events", action="store_true", help="a row for each appearance of a person, not each frame")


def identify(options: Namespace) -> int:
    watch, pipeline = Watch(options), pipeline_of(options)
    with Gallery(options.gallery, pipeline, far=options.far, create=False) as gallery:
        print(gallery.describe_threshold(), file=sys.stderr)
        events = Events(gallery)

        def report(scans: Iterable[Scan]) -> Iterator[tuple[Scan, list[Mark]]]:
            for scan, matches in gallery.match_scans(scans):
                if options.events:
                    _show_events(options, events.add(scan, matches))
                else:
                    _show_faces(options, scan, matches)
                yield scan, list(map(_mark, scan.faces, matches))

        return watch.run(pipeline, True, report, lambda: _show_events(options, events.finish()))


def _show_faces(options: Namespace, scan: Scan, matches: list[Match]) -> None:
    pairs = list(zip(scan.faces, matches, strict=True))
    faces = [match.to_json(face) for face, match in pairs]
    listing = "".join(f"\n  {where(face)} {match}" for face, match in pairs)
    show(options, scan.to_json(faces), f"{scan.place}:{listing or ' no faces'}")


def _show_events(options: Namespace, events: list[Event]) -> None:
    for event in events:
        if event.start is None or event.end is None:
            when = where(event.face)
        else:
            length = "still in view" if event.ongoing else f"for {event.end - event.start:.1f} s"
            when = f"from {moment_text(event.start, event.timestamp)}, {length}"
        show(options, event.to_json(), f"{event.path}, {when}: {event.match}")


def _mark(face: Face, match: Match) -> Mark:
    if match.name:
        return Mark(face, match.name, GREEN)
    return Mark(face, "", GREY) if match.problem else Mark(face, "unknown", AMBER)
