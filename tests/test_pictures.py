"""Pictures as people really save them come out as a viewer shows them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from runtime_core import PromptError
from runtime_core.vision.pictures import decode
from tests.support.vision import picture, saved

CLEAN = picture(60, 40)
PIXELS = np.asarray(CLEAN)
GREY = np.asarray(CLEAN.convert("L"))
LEFT = np.indices((40, 60))[1] < 30
HALF_WHITE = np.where(LEFT[..., None], 255, PIXELS)


def turned(orientation, stored, kind="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(Image.fromarray(stored), kind, exif=exif, quality=98)


def with_alpha(colours):
    return Image.fromarray(np.dstack([colours, np.where(LEFT, 0, 255).astype(np.uint8)]))


def with_a_clear_colour():
    indexed = Image.fromarray(np.where(LEFT, 255, np.asarray(CLEAN.quantize(255))).astype(np.uint8), "P")
    indexed.putpalette([*CLEAN.quantize(255).getpalette(), 0, 0, 0])
    return indexed


# The orientation, and a resolution that is text where it should be a fraction.
ODD_TAGS = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
SAVED = {
    **{
        f"{kind} with the orientation {orientation}": (turned(orientation, stored, kind), PIXELS)
        for kind in ("PNG", "TIFF")
        for orientation, stored in {
            4: PIXELS[::-1],
            5: PIXELS.swapaxes(0, 1),
            7: PIXELS[::-1, ::-1].swapaxes(0, 1),
        }.items()
    },
    "odd EXIF tags": (saved(Image.fromarray(np.rot90(PIXELS)), "JPEG", exif=b"Exif\0\0" + ODD_TAGS), PIXELS),
    "unreadable EXIF data": (saved(CLEAN, exif=b"Exif\0\0nonsense"), PIXELS),
    "TIFF of floats": (saved(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY[..., None]),
    "32-bit TIFF of 8-bit levels": (saved(Image.fromarray(GREY.astype(np.int32)), "TIFF"), GREY[..., None]),
    "dark 16-bit PNG": (saved(Image.fromarray(GREY.astype(np.uint16))), 0),
    "JPEG turned right": (turned(6, np.rot90(PIXELS)), PIXELS),
    "JPEG upside down": (turned(3, np.rot90(PIXELS, 2)), PIXELS),
    "JPEG mirrored": (turned(2, PIXELS[:, ::-1]), PIXELS),
    "WebP turned left": (turned(8, np.rot90(PIXELS, -1), "WEBP"), PIXELS),
    "progressive JPEG": (saved(CLEAN, "JPEG", progressive=True, quality=98), PIXELS),
    "CMYK JPEG": (saved(CLEAN.convert("CMYK"), "JPEG", quality=98), PIXELS),
    "JPEG with a second picture": (saved(CLEAN, "MPO", save_all=True, append_images=[picture(9, 9, 1)]), PIXELS),
    "PNG with transparency": (saved(with_alpha(PIXELS)), HALF_WHITE),
    "grey PNG with transparency": (saved(with_alpha(GREY)), np.where(LEFT, 255, GREY)[..., None]),
    "palette PNG": (saved(CLEAN.quantize()), PIXELS),
    "palette PNG with transparency": (saved(with_a_clear_colour(), transparency=255), HALF_WHITE),
    "grey PNG": (saved(Image.fromarray(GREY)), GREY[..., None]),
    "16-bit PNG": (saved(Image.fromarray(GREY * np.uint16(257))), GREY[..., None]),
    "16-bit TIFF": (saved(Image.fromarray((GREY * np.uint16(257)).astype(">u2")), "TIFF"), GREY[..., None]),
    "1-bit PNG": (saved(Image.fromarray(LEFT)), 255 * LEFT[..., None]),
    "WebP with transparency": (saved(with_alpha(PIXELS), "WEBP", lossless=True), HALF_WHITE),
    "animated GIF": (saved(CLEAN, "GIF", save_all=True, append_images=[picture(60, 40, 1)]), PIXELS),
    "BMP": (saved(CLEAN, "BMP"), PIXELS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_upright_picture_on_white(name):
    content, expected = SAVED[name]
    found = np.asarray(decode(content, "it"))
    assert found.shape == PIXELS.shape
    assert abs(found.astype(int) - expected).mean() < 7  # another picture differs by about 60


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no known format"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "no known format"),
        (saved(CLEAN, "EPS"), "no known format"),
        (saved(CLEAN)[:900], "damaged"),
        (saved(CLEAN, "JPEG")[:900], "damaged"),
        (Image.new("RGB", (0, 5)), "no pixels"),
    ],
    ids=["empty", "SVG", "PostScript", "cut PNG", "cut JPEG", "no pixels"],
)
def test_what_is_no_whole_picture_is_refused(content, cause):
    with pytest.raises(PromptError, match=f"it .*{cause}"):
        decode(content, "it")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])  # past our limit, Pillow's warning, and its refusal
def test_too_many_pixels_are_refused_before_they_are_decoded(side, monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    content = saved(CLEAN)
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(PromptError, match="over 80,000,000 pixels"):
        decode(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:], "it")
