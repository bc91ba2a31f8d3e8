"""Pictures into an MP4 file that plays at the speed at which they were taken."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np

from facekit.core.errors import FacekitError
from facekit.core.files import atomic_path
from facekit.inference.frames.capture import Frame, for_opencv

# A longer pause, such as a disconnection, is cut to this.
LONGEST_PAUSE_SECONDS = 2.0


@contextmanager
def write_video(path: Path) -> Iterator[Callable[[np.ndarray, Frame], None]]:
    """Yields a function that adds an RGB picture in a frame's place. With no pictures, nothing is written."""
    with ExitStack() as stack:
        writers: list[_Writer] = []

        def add(picture: np.ndarray, frame: Frame) -> None:
            if not writers:
                writers.append(_Writer(stack.enter_context(atomic_path(path, private=True)), picture, frame))
                stack.callback(writers[0].video.release)
            writers[0].add(picture, frame.time)

        yield add
        if writers and not writers[0].finish():
            raise FacekitError(f"{path}: cannot write the video; the disk may be full")


class _Writer:
    def __init__(self, path: Path, first: np.ndarray, frame: Frame) -> None:
        self._path, self._rate, self._start = for_opencv(path), round(frame.rate, 2) or 0.01, frame.time
        # The codec needs even sides.
        self._size = (first.shape[1] + first.shape[1] % 2, first.shape[0] + first.shape[0] % 2)
        self.video = cv2.VideoWriter(
            self._path, cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), self._rate, self._size
        )
        self._last, self._count = first, 0

    def add(self, picture: np.ndarray, time: float) -> None:
        """The last picture stays up in the place of frames that were dropped."""
        missing = round((time - self._start) * self._rate) - self._count
        held = min(missing, round(LONGEST_PAUSE_SECONDS * self._rate))
        self._start += (missing - held) / self._rate
        for _ in range(held):
            self.video.write(self._last)
        self._last = cv2.cvtColor(cv2.resize(picture, self._size), cv2.COLOR_RGB2BGR)
        # A source that runs ahead of its stated rate has more pictures than there are places.
        if missing >= -1:
            self.video.write(self._last)
            self._count += max(held, 0) + 1

    def finish(self) -> bool:
        """Whether the file is whole, since OpenCV does not report a failed write."""
        self.video.release()
        return cv2.VideoCapture(self._path, cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) == self._count
