"""The newest frame of a camera or a stream, through disconnections."""

import logging
import math
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from datetime import UTC, datetime

import cv2

from facekit.core.errors import FacekitError
from facekit.core.sources import Source, shown
from facekit.inference.frames.capture import READ_SECONDS, Frame, open_capture, photo_of, rate_of

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 5.0


def read_live(video: cv2.VideoCapture, source: Source, seconds: float = math.inf) -> Generator[Frame, None, None]:
    """Frames that arrive while the caller is busy are dropped, so it never falls behind."""
    receiver = _Receiver(video, source)
    receiver.start()
    try:
        while (left := receiver.began + seconds - time.monotonic()) > 0:
            if frame := receiver.take(min(left, 1)):
                yield frame
            elif not receiver.is_alive():
                raise FacekitError(f"{shown(source)}: its frames can no longer be read")
    finally:
        receiver.stopped.set()
        # Frees the camera for the next reader. Python may abort if it exits while OpenCV is about to return.
        receiver.join(READ_SECONDS + 1)


class _Receiver(threading.Thread):
    def __init__(self, video: cv2.VideoCapture, source: Source) -> None:
        super().__init__(daemon=True)
        self._video, self._source = video, source
        self._newest: Frame | None = None
        self._arrival = threading.Condition()
        self.began, self.stopped = time.monotonic(), threading.Event()

    def take(self, timeout: float) -> Frame | None:
        with self._arrival:
            self._arrival.wait_for(lambda: self._newest, timeout)
            frame, self._newest = self._newest, None
        return frame

    def run(self) -> None:
        number, pause = 0, 0.0
        while not self.stopped.is_set():
            decoded, pixels = self._video.read()
            if decoded:
                if pause:
                    log.info("%s: connected again", shown(self._source))
                now, photo = time.monotonic() - self.began, photo_of(pixels, self._source)
                with self._arrival:
                    self._newest = Frame(photo, number, now, rate_of(self._video), datetime.now(UTC))
                    self._arrival.notify()
                number, pause = number + 1, 0.0
            elif not self.stopped.is_set():
                if not pause:
                    log.warning("%s: connection lost; trying again until it is back", shown(self._source))
                self._video.release()
                pause = min(2 * pause or FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
                if not self.stopped.wait(pause):
                    with suppress(FacekitError):
                        self._video = open_capture(self._source)
        self._video.release()
