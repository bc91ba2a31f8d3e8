import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from facekit import FacekitError
from facekit.core.image import LazyPhoto, read_crop, read_image


@pytest.fixture
def picture():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)).resize(
        (96, 64), Image.BILINEAR
    )


def encoded(image, kind, **settings):
    content = io.BytesIO()
    image.save(content, kind, **settings)
    return content.getvalue()


def difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


STORED_AS = {
    1: None,
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_every_orientation_is_shown_upright(picture, kind, orientation):
    stored = picture.transpose(Image.Transpose[STORED_AS[orientation]]) if orientation > 1 else picture
    exif = Image.Exif()
    exif[274] = orientation
    photo = LazyPhoto(encoded(stored, kind, exif=exif, **({} if kind == "TIFF" else {"quality": 98})))
    assert (photo.width, photo.height) == (96, 64)
    assert difference(photo.pixels()[0], picture) < 3


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("L", "JPEG"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("RGB", "BMP"),
    ],
)
def test_every_mode_reads_as_its_rgb_rendering(picture, mode, kind):
    image = picture.convert(mode)
    assert difference(read_image(encoded(image, kind)), image.convert("RGB")) < 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(picture, kind):
    grey = np.asarray(picture.convert("L"))
    assert difference(read_image(encoded(Image.fromarray(grey.astype(np.uint16) * 257), kind))[..., 1], grey) == 0


def test_all_kinds_of_source_agree(picture, tmp_path):
    path = tmp_path / "Zoë 顔.PNG"
    picture.save(path)
    for source in (path, str(path), path.read_bytes(), picture, np.asarray(picture)):
        assert difference(read_image(source), picture) == 0


def test_a_jpeg_is_decoded_no_larger_than_asked(picture):
    pixels, scale = LazyPhoto(encoded(picture, "JPEG", quality=98)).pixels(0.3)
    assert scale == 0.5
    assert difference(pixels, picture.reduce(2)) < 4


def gigapixel_png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", 40000, 40000, 8, 2, 0, 0, 0)) + chunk(b"IDAT")


def test_bad_files_are_named_with_their_cause(picture, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    cases = {
        "empty.jpg": (b"", "not an image"),
        "page.jpg": (b"<html>", "not an image"),
        "script.jpg": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        "cut.jpg": (encoded(picture, "JPEG")[:-200], "damaged"),
        "cut.png": (encoded(picture, "PNG")[:-200], "damaged"),
        "huge.png": (gigapixel_png(), "limit"),
        "phone.heic": (b"\0\0\0\x18ftypheic" + bytes(40), "`heic` extra"),
    }
    for name, (content, cause) in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(FacekitError, match=f"{name}: .*{cause}"):
            read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((20, 20, 3), np.float32), "float32"),
        (np.zeros((3, 20, 20), np.uint8), "channels first"),
        (np.zeros((1, 20, 20, 3), np.uint8), "shape"),
    ],
)
def test_arrays_that_would_give_a_wrong_answer_are_refused(array, cause):
    with pytest.raises(FacekitError, match=cause):
        read_image(array)


def test_a_photo_is_not_squeezed_into_a_crop(picture):
    with pytest.raises(FacekitError, match="not an aligned crop"):
        read_crop(picture, (112, 112))
