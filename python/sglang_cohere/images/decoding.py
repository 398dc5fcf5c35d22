"""Turns an image file into the RGB pixels that a viewer shows."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

# Above any phone's or camera's usual photo. Decoded, this takes 240 MB.
MAX_PIXELS = 80_000_000
# Pillow knows more, some of them through other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Pillow's `exif_transpose` writes the other tags back, and fails on a camera's mistyped one.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes) -> Image.Image:
    """Raises ValueError. An animation gives its first frame."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return as_shown(image)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels. Scale it down") from None
    except UnidentifiedImageError:
        raise ValueError(f"it is not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise ValueError(f"it is cut off or damaged ({error})") from error


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, with eight bits to a colour, and on white where it is transparent."""
    _load(image)
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, struct.error):  # A viewer too ignores EXIF data that it cannot read.
        turn = None
    if image.mode.startswith(("I", "F")):
        image = _narrowed(image)
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _load(image: Image.Image) -> None:
    """Pillow scales a PNG's pixels to eight bits, but not the colour that is transparent."""
    tiles = getattr(image, "tile", None)
    stored = tiles[0].args if tiles and "transparency" in image.info else None
    image.load()
    if stored in ("L;2", "L;4"):
        image.info["transparency"] *= 85 if stored == "L;2" else 17
    elif stored == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])


def _narrowed(image: Image.Image) -> Image.Image:
    """Pillow would clip deep grey to eight bits, not scale it."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=1, neginf=0)
    # Modes I and F do not say which value is white.
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    peak = values.max()
    white = next((usual for usual in whites if peak < 2 * usual), peak)
    if (clear := image.info.get("transparency")) is not None:
        values[values == clear] = white
    values *= 255 / white
    return Image.fromarray(values.round(out=values).clip(0, 255, out=values).astype(np.uint8))
