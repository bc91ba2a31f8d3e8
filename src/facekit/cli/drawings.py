"""Where `--draw` puts each annotated photo and video."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from facekit.core.errors import FacekitError
from facekit.core.files import FileKind, check_output, write_bytes
from facekit.core.image import LazyPhoto, encode_image
from facekit.core.sources import is_live, is_stream
from facekit.inference.drawing import Mark, draw_marks
from facekit.inference.frames.capture import Frame
from facekit.inference.frames.writing import write_video
from facekit.inference.video import is_video

PICTURE = FileKind("a drawing", rb"\xff\xd8\xff", ".faces.jpg")
VIDEO = FileKind("a drawn video", rb".{4}ftyp", ".faces.mp4")


class Drawings:
    """Refuses when it is made, before anything is written, if a drawing would take the place of something else."""

    def __init__(self, folder: str, given: list[str], sources: list[str], frames_as_pictures: bool) -> None:
        if any(Path(folder).resolve().is_relative_to(Path(path).resolve()) for path in given if not is_live(path)):
            raise FacekitError(f"{folder}: is among the inputs; draw somewhere else")
        self._folder, self._frames_as_pictures = folder, frames_as_pictures
        self._began = time.strftime("%Y%m%d-%H%M%S") + f"-{os.getpid()}"
        self._root = os.path.commonpath(
            [os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path) or ".") for path in given]
        )
        self._inputs = {os.path.realpath(source): source for source in sources}
        for source in sources:
            if self._gets_a_video(source):
                self._target(source, VIDEO)
            else:
                self._target(source, PICTURE, 0 if is_video(source) else None)

    def photo(self, path: str, marks: list[Mark]) -> None:
        self._picture(self._target(path, PICTURE), LazyPhoto(path), marks)

    @contextmanager
    def video(self, source: str) -> Iterator[Callable[[Frame, list[Mark]], None]]:
        if self._gets_a_video(source):
            with write_video(self._target(source, VIDEO)) as add:
                yield lambda frame, marks: add(draw_marks(frame.photo.pixels()[0], marks), frame)
        else:
            yield lambda frame, marks: self._picture(self._target(source, PICTURE, frame.number), frame.photo, marks)

    def _gets_a_video(self, source: str) -> bool:
        return is_live(source) or (is_video(source) and not self._frames_as_pictures)

    def _target(self, source: str, kind: FileKind, frame: int | None = None) -> Path:
        if is_live(source):
            # No part of a URL, which may hold a password.
            name = f"{'stream' if is_stream(source) else 'camera'}-{self._began}"
        else:
            # The whole name stays, so that no drawing takes the place of a photo or of another drawing.
            name = os.path.relpath(source, self._root) + ("" if frame is None else f".{frame:06d}")
        target = Path(self._folder, name + kind.suffix)
        check_output(target, kind, self._inputs.get(os.path.realpath(target)))
        return target

    @staticmethod
    def _picture(target: Path, photo: LazyPhoto, marks: list[Mark]) -> None:
        write_bytes(target, encode_image(draw_marks(photo.pixels()[0], marks), target), durable=False, private=True)
