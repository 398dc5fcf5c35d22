"""Turns an image file into the RGB pixels that a viewer shows."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

# Above any phone's or camera's usual photo. Decoded, this takes 240 MB.
MAX_PIXELS = 80_000_000
# Pillow knows more, some of them through other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def decode_image(data: bytes) -> Image.Image:
    """Raises ValueError. An animation gives its first frame."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):
            # Pillow would clip sixteen bits of grey, not scale them.
            upright = upright.convert("I").point(lambda value: value / 257 + 0.5)
        return upright.convert("RGB")
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels. Scale it down") from None
    except UnidentifiedImageError:
        raise ValueError(f"it is not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise ValueError(f"it is cut off or damaged ({error})") from error
