"""Faces in videos, cameras and streams. Each frame is judged as a still would be, so no answer carries over."""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Protocol

import cv2
import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.folders import VIDEO_SUFFIXES, has_suffix
from facekit.core.parallel import ordered_map
from facekit.core.sources import Source, is_live, is_stream, shown
from facekit.inference.detectors.base import Detector
from facekit.inference.embedder import Embedder
from facekit.inference.frames.capture import Frame, open_capture
from facekit.inference.frames.live import read_live
from facekit.inference.frames.recording import read_recording
from facekit.inference.scan import Scan
from facekit.inference.tracking import Tracker
from facekit.runtime.engine import Compute


class Models(Protocol):
    """What this file needs of a `Pipeline`, which imports it."""

    compute: Compute

    @property
    def detector(self) -> Detector: ...
    @property
    def embedder(self) -> Embedder: ...
    @property
    def workers(self) -> "Models": ...


def is_video(source: Source) -> bool:
    """Whether it is a video file, a camera or a stream."""
    return is_live(source) or has_suffix(str(source), VIDEO_SUFFIXES)


def scan_video(source: Source, pipeline: Models, embed: bool) -> Iterator[Scan]:
    """A scan for each frame and, if the source fails, a last one with the error."""
    try:
        with closing(scan_frames(source, pipeline, embed)) as frames:
            yield from (scan for scan, _ in frames)
    except FacekitError as error:
        nothing = np.zeros((0, pipeline.embedder.dimension if embed else 0), np.float32)
        yield Scan(shown(source), [], nothing, str(error))


def scan_frames(
    source: Source, pipeline: Models, embed: bool, seconds: float = math.inf
) -> Generator[tuple[Scan, Frame], None, None]:
    """Each scan with its picture, for the first `seconds`. A damaged file raises after its last readable frame."""
    # Before connecting, since loading takes longer than a camera waits.
    _ = pipeline.detector, embed and pipeline.embedder
    video, tracker, name = open_capture(source), Tracker(), shown(source)
    # A URL that states its length is a file on a server.
    live = is_live(source) and not (is_stream(source) and video.get(cv2.CAP_PROP_FRAME_COUNT) > 0)
    failures: list[FacekitError] = []

    def until_failure() -> Iterator[Frame]:
        # Raising here would lose the frames that the workers still hold.
        try:
            yield from itertools.takewhile(lambda frame: frame.time < seconds, frames)
        except FacekitError as error:
            failures.append(error)

    with closing(read_live(video, source, seconds) if live else read_recording(video, str(source))) as frames:
        if live:
            # All threads on one frame give the shortest delay.
            judged: Iterator[_Judged] = map(partial(_judge, pipeline, embed), until_failure())
        else:
            work = partial(_judge, pipeline.workers, embed)
            judged = ordered_map(work, until_failure(), pipeline.compute.threads, ahead=2)
        for frame, faces, embeddings in judged:
            tracks = tracker.follow(frame, faces, embeddings)
            yield Scan(name, faces, embeddings, None, frame.number, tracks, frame.time, frame.timestamp), frame
    if failures:
        raise failures[0]


_Judged = tuple[Frame, list[Face], np.ndarray]


def _judge(pipeline: Models, embed: bool, frame: Frame) -> _Judged:
    faces = pipeline.detector.detect(frame.photo)
    if embed:
        return frame, *pipeline.embedder.assess(frame.photo, faces)
    return frame, faces, np.zeros((0, 0), np.float32)
