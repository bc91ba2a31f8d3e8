"""Every frame of a video that has an end, and whether any were lost."""

import os
import subprocess
import sys
from collections.abc import Generator

import cv2

from facekit.core.errors import FacekitError
from facekit.core.folders import OPEN_ENDED_SUFFIXES, has_suffix
from facekit.core.sources import is_stream, shown
from facekit.inference.frames.capture import Frame, photo_of, rate_of

# OpenCV reports a bad packet as it does the end of the file. This many in a row are the end.
MAX_FAILURES = 5000
_DECODE = (
    "import cv2, os, sys\nvideo = cv2.VideoCapture(os.fsencode(sys.argv[1]), cv2.CAP_FFMPEG)\nwhile video.grab(): pass"
)


def read_recording(video: cv2.VideoCapture, source: str) -> Generator[Frame, None, None]:
    """The frames that can be read; then, if there were others, an error with the count."""
    stated, rate = int(video.get(cv2.CAP_PROP_FRAME_COUNT)), rate_of(video)
    count, failures, skipped, time = 0, 0, False, -1 / rate
    try:
        # Over the network, each failure takes seconds.
        while failures < (1 if is_stream(source) or count == stated else MAX_FAILURES):
            decoded, pixels = video.read()
            if not decoded:
                failures += 1
                continue
            skipped, failures = skipped or failures > 0, 0
            # Raw streams have no times, and joined recordings start theirs again.
            given = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            time = given if given > time and given >= 0 else time + 1 / rate
            yield Frame(photo_of(pixels, source), count, time, rate)
            count += 1
    finally:
        video.release()
    if skipped or not count or _lost_frames(source, stated - count, stated - 1 - time * rate, rate):
        total = f" of about {stated:,}" if stated > count else ""
        raise FacekitError(f"{shown(source)}: damaged video: {count:,}{total} frames could be read")


def _lost_frames(source: str, too_few: int, too_early: float, rate: float) -> bool:
    """The stated count is no proof: a longer sound track, a varying rate or a trimmed start each put it too high."""
    if is_stream(source):
        return too_few > 0 and too_early > rate
    # An AVI file's count is exact, and its times are frame numbers.
    if has_suffix(source, frozenset([".avi"])) and too_few > 0 and too_early > 2.5:
        return True
    return (too_few != 0 or has_suffix(source, OPEN_ENDED_SUFFIXES)) and _ffmpeg_complains(source)


def _ffmpeg_complains(path: str) -> bool:
    """FFmpeg tells of damage only in its log, which OpenCV prints to the standard output of the whole process."""
    command = [sys.executable, "-P", "-c", _DECODE, os.path.abspath(path)]
    errors_only = os.environ | {"OPENCV_FFMPEG_LOGLEVEL": "16"}
    return b"[OPENCV:FFMPEG" in subprocess.run(command, env=errors_only, capture_output=True).stdout
