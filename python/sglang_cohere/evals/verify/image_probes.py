"""Asks a vision model for logprobs after an image."""

from sglang_cohere.evals.pictures import data_url, picture
from sglang_cohere.evals.verify.probes import Probe, Reading
from sglang_cohere.evals.verify.target import Target

_STEPS = 12
# A model with no tiles gets an image that is this many tokens high.
_SIDE_TOKENS = 8
_TOP_TOKENS = 5


def take_image_probes(target: Target, checkpoint: str) -> list[Probe]:
    """The tiles and tokens for transformers are those of the checkpoint's own processor."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(checkpoint)
    cutter = processor.image_processor
    side = cutter.size.get("height") or _SIDE_TOKENS * cutter.patch_size * cutter.merge_size
    image = picture(2 * side, side)
    text = f"{processor.image_token} This picture shows"
    inputs = processor(images=[image], text=text, return_tensors="pt")
    fields = {
        "image_data": data_url(image),
        "return_logprob": True,
        "top_logprobs_num": _TOP_TOKENS,
    }
    info = target.client.generate(text, _STEPS, **fields)["meta_info"]
    prompt = inputs["input_ids"][0].tolist()
    readings = [
        Reading("image", position, {t: float("nan" if v is None else v) for v, t, _ in row})
        for position, row in enumerate(info["output_top_logprobs"], len(prompt) - 1)
    ]
    tokens = prompt + [token for _, token, _ in info["output_token_logprobs"]]
    # transformers would take an image token in the reply for one more patch.
    written = [*tokens[len(prompt) : -1], processor.image_token_id].index(processor.image_token_id)
    return [Probe(tokens[: len(prompt) + written], readings[: written + 1], dict(inputs))]
