"""Decodes pictures as people really send them into upright 8-bit RGB. Pillow does the decoding."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from runtime_core.errors import PromptError

MOST_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of Pillow's others start programs
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_UNDOING = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TURNS, start=2)}


def decode(source: bytes | Image.Image, what: str) -> Image.Image:
    """Return a file's first frame, as a viewer would show it on white. `what` names the picture in errors."""
    try:
        picture = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
        if picture.width * picture.height > MOST_PIXELS:  # only the header has been read so far
            raise Image.DecompressionBombError
        if not picture.width * picture.height:
            raise ValueError("it has no pixels")
        picture.load()  # which turns a TIFF
        return _as_rgb(_upright(picture))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PromptError(f"{what} has over {MOST_PIXELS:,} pixels", remedy="scale it down") from None
    except UnidentifiedImageError:
        raise PromptError(f"{what} is in no known format", remedy=f"use one of: {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many classes
        raise PromptError(f"{what} is damaged ({error!s:.100})", remedy="save it again") from error


def _upright(picture: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also writes the EXIF data anew, which fails on the odd tags that viewers pass over."""
    turn = None
    with contextlib.suppress(Exception):
        turn = _UNDOING[picture.getexif()[ExifTags.Base.Orientation]]
    return picture if turn is None else picture.transpose(turn)


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode[0] in "IF":  # Pillow would clip these greys to 255, where they must be scaled
        levels = np.nan_to_num(np.asarray(picture, np.float32), posinf=0).clip(0)
        most = float(levels.max())
        # Numbers of 32 bits have no fixed range, so they get the first usual one that holds them.
        whites = (2**16 - 1,) if "16" in picture.mode else (1, 2**8 - 1, 2**16 - 1, most)
        white = next(white for white in whites if white >= most)
        picture = Image.fromarray((levels * (255 / white)).round().astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
