import io
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sglang_cohere.evals.pictures import picture, saved
from sglang_cohere.images.decoding import decode_image
from sglang_cohere.images.placeholders import expand_placeholders

ORIGINAL = picture(48, 32)
GREY = ORIGINAL.convert("L")
PALETTE = ORIGINAL.quantize(256)


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("data", "expected", "loss"),
    [
        (saved(ORIGINAL.convert("CMYK"), "JPEG", quality=98), ORIGINAL, 2),
        (saved(ORIGINAL.convert("RGBA")), ORIGINAL, 0),
        (saved(PALETTE), PALETTE, 0),
        (saved(PALETTE, "GIF"), PALETTE, 0),
        (saved(ORIGINAL, "WEBP", lossless=True), ORIGINAL, 0),
        (saved(GREY), GREY, 0),
        (saved(GREY.convert("LA")), GREY, 0),
        (saved(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY, 0),
    ],
    ids=["CMYK", "alpha", "palette", "GIF", "WebP", "grey", "grey with alpha", "16-bit grey"],
)
def test_image_as_people_save_it_gives_its_colours(data, expected, loss):
    assert distance(decode_image(data), expected) <= loss


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_exif_orientation_equals_that_of_transformers(orientation):
    from transformers.image_utils import load_image

    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(ORIGINAL, "JPEG", exif=exif)
    assert distance(decode_image(data), load_image(Image.open(io.BytesIO(data)))) == 0


@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "TIFF"]),
    st.integers(0, 400),
    st.binary(max_size=4),
)
@pytest.mark.filterwarnings("ignore")
def test_damaged_file_gives_pixels_or_a_value_error(kind, place, damage):
    data = saved(ORIGINAL, kind)
    try:
        image = decode_image(data[:place] + damage + data[place + 4 :])
    except ValueError:
        return
    assert image.mode == "RGB"


def expanded(prompt):
    """For an image with tiles of two and three tokens, and another with one tile of two."""
    tiler = SimpleNamespace(tokens_in=len, tokens_for=lambda tiles: f"({'|'.join(tiles)})".encode())
    images = [["##", "###"], ["##"]]
    return bytes(expand_placeholders(prompt, images, tiler, ord("#"), "<image>"))


@pytest.mark.parametrize("prompt", [b"a#b#", b"a(##|###)b(##)"])
def test_prompt_may_have_placeholders_or_be_expanded_already(prompt):
    assert expanded(prompt) == b"a(##|###)b(##)"


@pytest.mark.parametrize("prompt", [b"", b"#", b"###", b"(###|##)(##)", b"(##|###)(#a#)"])
def test_prompt_with_other_image_tokens_is_refused(prompt):
    with pytest.raises(ValueError, match=f"2 images, but its prompt has {prompt.count(b'#')} "):
        expanded(prompt)
