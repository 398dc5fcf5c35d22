import io
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sglang_cohere.evals.pictures import picture, saved
from sglang_cohere.images.decoding import as_shown, decode_image
from sglang_cohere.images.placeholders import expand_placeholders
from support.images import ON_NOTHING, ON_WHITE, lettering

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


def png(depth, kind, ink, paper):
    """Text on a colour that is declared transparent, at depths that Pillow does not write."""

    def chunk(name, data):
        return struct.pack(f">I4s{len(data)}sI", len(data), name, data, zlib.crc32(name + data))

    rows = b""
    for row in np.asarray(ON_WHITE.convert("1")):
        bits = "".join(f"{v:0{depth}b}" for is_paper in row for v in (paper if is_paper else ink))
        rows += b"\0" + int(bits, 2).to_bytes(len(bits) // 8, "big")
    chunks = {
        b"IHDR": struct.pack(">II5B", *ON_WHITE.size, depth, kind, 0, 0, 0),
        b"tRNS": struct.pack(f">{len(paper)}H", *paper),
        b"IDAT": zlib.compress(rows),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks, chunks.values()))


def indexed():
    image = lettering("P", 1, 0)
    image.putpalette([0] * 6)
    return image


TRANSPARENT = {
    "RGBA": saved(ON_NOTHING),
    "LA": saved(ON_NOTHING.convert("LA")),
    "palette": saved(indexed(), transparency=0),
    "palette with alphas": saved(ON_NOTHING.quantize()),
    "RGB with a key": png(8, 2, [0, 0, 0], [1, 2, 3]),
    "16-bit RGB with a key": png(16, 2, [0, 0, 0], [0x1234, 0x0100, 0x8000]),
    **{f"{depth}-bit grey with a key": png(depth, 0, [0], [1]) for depth in (2, 4, 8, 16)},
    "GIF": saved(ON_NOTHING, "GIF"),
    "animation": saved(ON_NOTHING, save_all=True, append_images=[ON_NOTHING.rotate(90)]),
    "WebP": saved(ON_NOTHING, "WEBP", lossless=True),
    "TIFF": saved(ON_NOTHING, "TIFF"),
    "TIFF with a palette": saved(ON_NOTHING.quantize().convert("PA"), "TIFF"),
}


@pytest.mark.parametrize("kind", TRANSPARENT)
def test_black_text_on_a_transparent_ground_is_seen_on_white(kind):
    assert distance(decode_image(TRANSPARENT[kind]), ON_WHITE) == 0
    assert distance(as_shown(Image.open(io.BytesIO(TRANSPARENT[kind]))), ON_WHITE) == 0


@pytest.mark.parametrize("kind", ["WEBP", "AVIF"])
def test_lossy_file_with_transparency_is_seen_on_white(kind):
    assert distance(decode_image(saved(ON_NOTHING, kind, quality=95)), ON_WHITE) < 2


def test_half_transparent_colour_is_blended_with_white():
    image = Image.new("RGBA", (1, 1), (255, 0, 100, 51))
    assert decode_image(saved(image)).getpixel((0, 0)) == (255, 204, 224)


@pytest.mark.parametrize(
    ("kind", "factor"), [(">u2", 257), ("i4", 1), ("i4", 257), ("f4", 1), ("f4", 1 / 255)]
)
def test_deep_grey_tiff_is_scaled_and_not_clipped(kind, factor):
    image = Image.fromarray((np.asarray(GREY, float) * factor).astype(kind))
    assert distance(decode_image(saved(image, "TIFF")), GREY) == 0


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [
        ("i4", 0, 4095),
        ("i4", -1000, 3000),
        ("i4", 0, 2**30),
        ("f4", 0, 3),
        ("f4", 0, 500),
        ("f4", 0, 1e-6),
        ("f4", -1, 1),
        ("f4", -80, -20),
        ("f4", 280, 300),
    ],
)
def test_tiff_of_measurements_is_stretched_from_black_to_white(kind, black, white):
    ramp = np.linspace(0, 1, 256)[None]
    data = saved(Image.fromarray((black + ramp * (white - black)).astype(kind)), "TIFF")
    assert np.array_equal(np.asarray(decode_image(data))[0, :, 0], np.arange(256))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([np.nan, -np.inf, 10, 20, np.inf], [0, 0, 0, 255, 255]), ([np.nan], [0]), ([1], [255])],
)
def test_tiff_with_gaps_or_one_value_is_read(values, expected):
    data = saved(Image.fromarray(np.array([values], "f4")), "TIFF")
    assert np.asarray(decode_image(data))[0, :, 0].tolist() == expected


def test_tiff_with_several_pages_is_refused_but_not_one_with_a_thumbnail():
    with pytest.raises(ValueError, match=r"^it is a TIFF file with several pages"):
        decode_image(saved(ORIGINAL, "TIFF", save_all=True, append_images=[GREY.copy()]))
    thumbnail = ORIGINAL.reduce(2)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    data = saved(ORIGINAL, "TIFF", save_all=True, append_images=[thumbnail])
    assert distance(decode_image(data), ORIGINAL) == 0


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_turned_file_with_transparency_is_upright_and_on_white(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(ON_NOTHING.rotate(90, expand=True), kind, exif=exif, lossless=True)
    assert distance(decode_image(data), ON_WHITE) == 0


def test_photo_with_faulty_exif_data_is_still_read():
    # An orientation, and a resolution that is stored as text.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 3, 0x011A, 2, 3, b"72", 0)
    mistyped = saved(ORIGINAL.rotate(180), exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert distance(decode_image(mistyped), ORIGINAL) == 0
    assert distance(decode_image(saved(ORIGINAL, exif=b"Exif\0\0not TIFF")), ORIGINAL) == 0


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
