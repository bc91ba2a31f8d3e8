"""Faces in a video, followed from frame to frame so that each is embedded only now and then."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.core.folders import VIDEO_SUFFIXES, has_suffix
from facekit.core.image import LazyPhoto
from facekit.core.parallel import ordered_map
from facekit.core.scenes import overlaps
from facekit.core.sources import Source, is_live
from facekit.inference.detectors.base import Detector
from facekit.inference.embedder import Embedder
from facekit.inference.scan import Scan

MIN_OVERLAP = 0.3
# A face that the detector misses for longer than this many frames starts a new track.
PATIENCE = 5
REFRESH_FRAMES = 30
# After a cut, another person can stand in the same place: the face's thumbnail must stay alike too.
THUMBNAIL, MIN_LIKENESS = (16, 16), 0.8


@dataclass
class _Track:
    number: int
    face: Face
    seen_at: int
    thumbnail: np.ndarray
    embedding: np.ndarray | None = None
    embedded_at: int = 0
    embedded_size: float = 0.0

    def is_stale(self, frame: int) -> bool:
        grown = self.face.size > 1.3 * self.embedded_size
        return self.embedding is None or grown or frame - self.embedded_at >= REFRESH_FRAMES


def read_frames(path: str) -> Iterator[LazyPhoto]:
    if not os.path.isfile(path):
        raise FacekitError(f"{path}: No such file or directory")
    # Absolute, so that FFmpeg never takes the name for a URL.
    video = cv2.VideoCapture(os.path.abspath(path), cv2.CAP_FFMPEG)
    try:
        if not video.grab():
            raise FacekitError(f"{path}: not a video that facekit reads")
        while True:
            yield LazyPhoto(cv2.cvtColor(video.retrieve()[1], cv2.COLOR_BGR2RGB), path)
            if not video.grab():
                return
    finally:
        video.release()


def is_video(source: Source) -> bool:
    """Whether it is a video file, a camera or a stream."""
    return is_live(source) or has_suffix(str(source), VIDEO_SUFFIXES)


def scan_video(source: Source, pipeline: Any, embed: Any, threads: int | None = None) -> Iterator[Scan]:
    if threads:
        return _scan(str(source), pipeline, embed, threads)
    return _scan(str(source), pipeline.workers.detector, pipeline.embedder if embed else None, pipeline.compute.threads)


def _scan(path: str, detector: Detector, embedder: Embedder | None, threads: int) -> Iterator[Scan]:
    tracks: list[_Track] = []
    numbers = itertools.count()
    frames = ordered_map(lambda photo: (photo, detector.detect(photo)), read_frames(path), threads, ahead=2)
    for frame, (photo, faces) in enumerate(frames):
        waiting = [track for track in tracks if frame - track.seen_at <= PATIENCE]
        present = []
        shared = overlaps(*(np.reshape([x.box for x in side], (-1, 4)) for side in (faces, [x.face for x in waiting])))
        for face, row in zip(faces, shared, strict=True):
            thumbnail = _thumbnail(photo, face)
            track = waiting[row.argmax()] if row.max(initial=0) >= MIN_OVERLAP else None
            if track and track.thumbnail @ thumbnail >= MIN_LIKENESS:
                shared[:, row.argmax()] = 0
                track.face, track.seen_at, track.thumbnail = face, frame, thumbnail
            else:
                track = _Track(next(numbers), face, frame, thumbnail)
            present.append(track)
        tracks = [track for track in waiting if track.seen_at < frame] + present
        embeddings = np.zeros((0, 0), np.float32)
        if embedder:
            stale = [track for track in present if track.is_stale(frame)]
            fresh = embedder.embed_faces(photo, [track.face for track in stale])
            for track, embedding in zip(stale, fresh, strict=True):
                track.embedding, track.embedded_at, track.embedded_size = embedding, frame, track.face.size
            embeddings = np.array([track.embedding for track in present]) if present else fresh
        yield Scan(path, faces, embeddings, frame=frame, tracks=[track.number for track in present])


def _thumbnail(photo: LazyPhoto, face: Face) -> np.ndarray:
    x1, y1, x2, y2 = face.box
    patch = cv2.getRectSubPix(photo.pixels()[0], (int(x2 - x1) + 1, int(y2 - y1) + 1), ((x1 + x2) / 2, (y1 + y2) / 2))
    values = cv2.resize(patch, THUMBNAIL, interpolation=cv2.INTER_AREA).mean(2).ravel()
    values -= values.mean()
    return values / (np.linalg.norm(values) + 1e-9)
