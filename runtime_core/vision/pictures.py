"""Decodes pictures as people really send them into upright 8-bit RGB. Pillow does the decoding."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from runtime_core.errors import PromptError

MOST_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of Pillow's others start programs


def decode(source: bytes | Image.Image, what: str) -> Image.Image:
    """Return a file's first frame, as a viewer would show it on white. `what` names the picture in errors."""
    try:
        picture = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
        if picture.width * picture.height > MOST_PIXELS:  # only the header has been read so far
            raise Image.DecompressionBombError
        if not picture.width * picture.height:
            raise ValueError("it has no pixels")
        return _as_rgb(ImageOps.exif_transpose(picture))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PromptError(f"{what} has over {MOST_PIXELS:,} pixels", remedy="scale it down") from None
    except UnidentifiedImageError:
        raise PromptError(f"{what} is in no known format", remedy=f"use one of: {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many classes
        raise PromptError(f"{what} is damaged ({error!s:.100})", remedy="save it again") from error


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit greys to 255, where they must be scaled
        picture = Image.fromarray((np.asarray(picture).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
