"""OpenCV's reader, for a file, a camera or a stream."""

import os
from dataclasses import dataclass
from datetime import datetime

import cv2

from facekit.core.errors import FacekitError
from facekit.core.image import LazyPhoto
from facekit.core.sources import Source, camera_index, is_stream, shown

# How long a stream may take to open, and then stay silent.
OPEN_SECONDS, READ_SECONDS = 10, 5
USUAL_RATE = 25.0

# OpenCV reads this once, at the first video of the process, which may come long before a URL with a password.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")


@dataclass(frozen=True)
class Frame:
    photo: LazyPhoto
    number: int
    # Seconds since the video began.
    time: float
    # Frames a second, as the source states it.
    rate: float
    # When it arrived, if the source is live.
    timestamp: datetime | None = None


def open_capture(source: Source) -> cv2.VideoCapture:
    if (index := camera_index(source)) is not None:
        video, cause = cv2.VideoCapture(index), "no such file, and no such camera that is free to use"
    elif is_stream(source):
        # Both libraries quote URLs in their logs.
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"
        limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 1000 * OPEN_SECONDS, cv2.CAP_PROP_READ_TIMEOUT_MSEC]
        scheme, rest = str(source).split(":", 1)
        video = cv2.VideoCapture(for_opencv(f"{scheme.lower()}:{rest}"), cv2.CAP_FFMPEG, [*limits, 1000 * READ_SECONDS])
        cause = "cannot open the stream; check its address, user and password"
    elif os.path.isfile(str(source)):
        # Absolute, so that FFmpeg never takes the name for a URL.
        video = cv2.VideoCapture(for_opencv(os.path.abspath(str(source))), cv2.CAP_FFMPEG)
        cause = "not a video that facekit reads, or one whose index is lost"
    else:
        raise FacekitError(f"{shown(source)}: No such file or directory")
    if not video.isOpened():
        raise FacekitError(f"{shown(source)}: {cause}")
    return video


def for_opencv(name: str | os.PathLike[str]) -> str:
    """OpenCV crashes on a string that is not valid UTF-8. It takes the bytes, though its annotations do not say so."""
    return os.fsencode(name)  # type: ignore[return-value]


def rate_of(video: cv2.VideoCapture) -> float:
    rate = video.get(cv2.CAP_PROP_FPS)
    return rate if 0 < rate <= 480 else USUAL_RATE


def photo_of(bgr: cv2.typing.MatLike, source: Source) -> LazyPhoto:
    return LazyPhoto(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), shown(source))
