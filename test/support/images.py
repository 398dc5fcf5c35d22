"""Compares a server's logprobs after images with transformers'."""

import torch
from PIL import Image, ImageDraw

from sglang_cohere.evals.pictures import data_url
from sglang_cohere.evals.random_vision import IMAGE_TOKEN_ID
from support.parity import BFLOAT16_MEAN_ERROR, FLOAT32_LARGEST_ERROR


def lettering(mode, ink, paper):
    """Text with hard edges, so that every mode can hold it exactly."""
    image = Image.new(mode, (48, 32), paper)
    draw = ImageDraw.Draw(image)
    draw.fontmode = "1"
    draw.text((2, 8), "Invoice", fill=ink)
    return image


ON_WHITE = lettering("RGB", "black", "white")
ON_NOTHING = lettering("RGBA", "black", (0, 0, 0, 0))


def ask_about(served, text, sources, new_tokens=12):
    """`{}` in the text stands for an image."""
    text = text.replace("{}", served.processor.image_token)
    fields = {"image_data": sources, "return_logprob": True, "top_logprobs_num": 5}
    return {**served.server.generate(text, new_tokens, **fields)["meta_info"], "text": text}


def image_errors(served, reply, images, reference=None, **options):
    inputs = served.processor(images=images, text=reply["text"], return_tensors="pt", **options)
    prompt = inputs["input_ids"][0].tolist()
    assert reply["prompt_tokens"] == len(prompt)
    # A random model may write the image token, which transformers would take for a patch.
    written = [token for _, token, _ in reply["output_token_logprobs"]]
    tokens = prompt + written[: [*written, IMAGE_TOKEN_ID].index(IMAGE_TOKEN_ID) + 1]
    expected = (reference or served.reference).logprobs(tokens[:-1], inputs["pixel_values"])
    rows = zip(reply["output_top_logprobs"], expected[len(prompt) - 1 :], strict=False)
    return torch.tensor(
        [abs(found - truth[token]) for row, truth in rows for found, token, _ in row]
    )


def assert_sees(served, text, images, sources=None, **options):
    reply = ask_about(served, text, sources or list(map(data_url, images)))
    found = image_errors(served, reply, images, **options)
    print(f"{len(found)} logprobs: largest error {found.max():.2g}, mean {found.mean():.2g}")
    if served.dtype == "float32":
        assert found.max() <= FLOAT32_LARGEST_ERROR
    else:
        assert found.mean() < BFLOAT16_MEAN_ERROR
    return reply
