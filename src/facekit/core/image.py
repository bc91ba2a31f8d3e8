"""Photos as people have them, read as upright 8-bit RGB."""

import io
import os
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from PIL import Image, ImageOps

from facekit.core.errors import FacekitError, TooLargeError, first_line
from facekit.core.files import PathLike, read_bytes

ImageSource = PathLike | bytes | Image.Image | np.ndarray

MAX_PIXELS = 175_000_000
MAX_FILE_BYTES = 1 << 30
# Pillow knows formats that start other programs, such as EPS. These do not.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_JPEG_REDUCTIONS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
_ORIENTATION_TAG = 274
# For each EXIF orientation: whether to transpose, and then OpenCV's code for the flip.
_UPRIGHT = {2: (False, 1), 3: (False, -1), 4: (False, 0), 5: (True, None), 6: (True, 1), 7: (True, -1), 8: (True, 0)}


class Upload(bytes):
    """An encoded photo from someone else, with a name for messages and its own limit of pixels."""

    name: str
    max_pixels: int

    def __new__(cls, content: bytes, name: str, max_pixels: int) -> Self:
        upload = super().__new__(cls, content)
        upload.name, upload.max_pixels = name, max_pixels
        return upload


def name_of(source: ImageSource) -> str:
    if isinstance(source, Upload):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__} image"


class LazyPhoto:
    """An image that is decoded only as finely as its readers ask: a JPEG at half size costs far less."""

    width: int
    height: int
    _upright: tuple[bool, int | None]

    def __init__(self, source: ImageSource, name: str | None = None) -> None:
        self.name = name or name_of(source)
        limit = min(source.max_pixels, MAX_PIXELS) if isinstance(source, Upload) else MAX_PIXELS
        self._jpeg: np.ndarray | None = None
        self._decoded: dict[int, np.ndarray] = {}
        if isinstance(source, str | os.PathLike):
            source = read_bytes(source, MAX_FILE_BYTES)
        try:
            if isinstance(source, bytes):
                self._open(source, limit)
            elif isinstance(source, Image.Image):
                self._hold(_render(source))
            else:
                self._hold(self._check(source))
        except Image.DecompressionBombError as error:
            raise TooLargeError(f"{self.name}: has more than the limit of {limit:,} pixels") from error
        except Image.UnidentifiedImageError as error:
            raise FacekitError(f"{self.name}: not an image that facekit reads, or empty") from error
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise FacekitError(f"{self.name}: damaged image: {first_line(error)}") from error

    def pixels(self, scale: float = 1.0) -> tuple[np.ndarray, float]:
        """The picture at `scale` times its size or larger, and the scale that it has."""
        reduction = max(step for step in _JPEG_REDUCTIONS if step == 1 or step * scale <= 1)
        if fine_enough := [step for step in self._decoded if step <= reduction]:
            reduction = max(fine_enough)
        else:
            assert self._jpeg is not None
            # OpenCV is quicker than Pillow to an array.
            decoded = cv2.imdecode(
                self._jpeg, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | _JPEG_REDUCTIONS[reduction]
            )
            if decoded is None:
                raise FacekitError(f"{self.name}: damaged image: the JPEG data is cut short or corrupt")
            turn, flip = self._upright
            decoded = cv2.transpose(decoded) if turn else decoded
            self._decoded[reduction] = decoded if flip is None else cv2.flip(decoded, flip)
        return self._decoded[reduction], 1 / reduction

    def _open(self, content: bytes, limit: int) -> None:
        formats: tuple[str, ...] = _FORMATS
        if content[4:8] == b"ftyp" and content[8:12] in _HEIC_BRANDS:
            try:
                import pillow_heif
            except ImportError as error:
                raise FacekitError(f"{self.name}: HEIC photos need facekit's `heic` extra") from error
            pillow_heif.register_heif_opener()
            formats = ("HEIF", "AVIF")
        image = Image.open(io.BytesIO(content), formats=formats)
        if image.width * image.height > limit:
            raise Image.DecompressionBombError
        if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
            self._jpeg = np.frombuffer(content, np.uint8)
            self._upright = _UPRIGHT.get(image.getexif().get(_ORIENTATION_TAG, 1), (False, None))
            self.width, self.height = image.size[::-1] if self._upright[0] else image.size
        else:
            self._hold(_render(image))

    def _hold(self, pixels: np.ndarray) -> None:
        self._decoded[1] = pixels
        self.height, self.width = pixels.shape[:2]

    def _check(self, array: object) -> np.ndarray:
        if not isinstance(array, np.ndarray):
            raise FacekitError(f"{self.name}: give a path, bytes, a PIL image or a NumPy array")
        if array.dtype != np.uint8:
            raise FacekitError(f"{self.name}: holds {array.dtype} values; give uint8 values from 0 to 255")
        if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
            raise FacekitError(f"{self.name}: shape {array.shape} has channels first; give (height, width, 3)")
        if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
            raise FacekitError(f"{self.name}: has shape {array.shape}; give (height, width, 3)")
        if array.shape[2:] == (3,):
            return np.ascontiguousarray(array)
        return _render(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def _render(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("it holds floating-point values; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def read_image(source: ImageSource) -> np.ndarray:
    return LazyPhoto(source).pixels()[0]


def read_crop(source: ImageSource, size: tuple[int, int]) -> np.ndarray:
    return crop_of(LazyPhoto(source), size)


def crop_of(photo: LazyPhoto, size: tuple[int, int]) -> np.ndarray:
    """An aligned crop, at a model's height and width."""
    if abs(photo.width * size[0] / (photo.height * size[1]) - 1) > 0.02:
        raise FacekitError(
            f"{photo.name}: is {photo.width} x {photo.height}, so not an aligned crop for a "
            f"{size[1]} x {size[0]} model; align photos with `facekit prepare`"
        )
    return resize(photo.pixels()[0], size[1], size[0])


def resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    # Bilinear sampling skips pixels below half size; halving first averages them, and is OpenCV's fast case.
    while pixels.shape[1] >= 2 * width + 2 and pixels.shape[0] >= 2 * height + 2:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return pixels if pixels.shape[:2] == (height, width) else cv2.resize(pixels, (width, height))


def encode_image(pixels: np.ndarray, name: PathLike) -> bytes:
    """In the format that the name's suffix stands for."""
    suffix = Path(name).suffix
    settings = [cv2.IMWRITE_JPEG_QUALITY, 95] if suffix == ".jpg" else []
    return cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), settings)[1].tobytes()
