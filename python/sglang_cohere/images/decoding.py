"""Turns an image file into the RGB pixels that a viewer shows."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin, UnidentifiedImageError

# Above any phone's or camera's usual photo. Decoded, this takes 240 MB.
MAX_PIXELS = 80_000_000
# Pillow knows more, some of them through other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_COPY_OR_MASK = 0b101
# Each copy in a TIFF file has half the size of the one before it, and may have a mask.
_MAX_COPIES = 32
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
        if not _has_more_pages(image):
            return as_shown(image)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels. Scale it down") from None
    except UnidentifiedImageError:
        raise ValueError(f"it is not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise ValueError(f"it is cut off or damaged ({error})") from error
    raise ValueError("it is a TIFF file with several pages. Send each page as an image")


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


def _has_more_pages(image: Image.Image) -> bool:
    """A TIFF file's further frames may also be smaller copies of the first, or its mask."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or not image.is_animated:
        return False
    for index, frame in enumerate(ImageSequence.Iterator(image)):
        is_copy = frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & _COPY_OR_MASK
        if index > _MAX_COPIES or (index and not is_copy):
            return True
    image.seek(0)
    return False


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
    values = np.array(image, np.float32)
    black, white = (0, 65535) if image.mode.startswith("I;16") else _black_and_white(values)
    if (clear := image.info.get("transparency")) is not None:
        values[values == clear] = white
    np.nan_to_num(values, copy=False, nan=black, posinf=white, neginf=black)
    scale = 255 / (white - black)
    values *= scale
    values -= black * scale
    return Image.fromarray(values.round(out=values).clip(0, 255, out=values).astype(np.uint8))


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    """Modes I and F do not say. Values that fill no usual range are stretched, as viewers do."""
    is_finite = np.isfinite(values)
    low = float(values.min(where=is_finite, initial=np.inf))
    peak = float(values.max(where=is_finite, initial=-np.inf))
    usual = next((white for white in (1, 255, 65535) if peak <= white), peak)
    if low >= peak or (low >= 0 and peak - low >= usual / 4):
        return 0, usual
    return low, peak
