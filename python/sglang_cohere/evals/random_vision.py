"""Vision checkpoints with random weights, and the processor files that go with them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from sglang_cohere.evals.checkpoint import write_checkpoint
from sglang_cohere.evals.random_model import random_tensors, write_byte_tokenizer
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.cache import new_folder

_IMAGE_TOKENS = {
    "image_token": "<|IMG_PATCH|>",
    "boi_token": "<|START_OF_IMG|>",
    "eoi_token": "<|END_OF_IMG|>",
    "img_line_break_token": "<|IMG_LINE_BREAK|>",
}
# It follows the three special tokens and the bytes.
IMAGE_TOKEN_ID = 259
_ARCHITECTURES = {"cohere2_vision": "Cohere2Vision", "aya_vision": "AyaVision"}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{% endfor %}"
)

COMMAND_A_TOWER: Mapping[str, Any] = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 512,
    "patch_size": 16,
}


def vision_config(
    model_type: str, text: Mapping[str, Any], tower: Mapping[str, Any], alignment: int
) -> dict[str, Any]:
    return {
        "architectures": [f"{_ARCHITECTURES[model_type]}ForConditionalGeneration"],
        "model_type": model_type,
        "dtype": text["dtype"],
        "image_token_index" if model_type == "aya_vision" else "image_token_id": IMAGE_TOKEN_ID,
        "alignment_intermediate_size": alignment,
        "tie_word_embeddings": text.get("tie_word_embeddings", True),
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False, **tower},
    }


def write_vision_model(folder: Path, config: Mapping[str, Any]) -> Path:
    with new_folder(folder) as staging:
        write_checkpoint(staging, config, as_published(random_tensors(config), config))
        write_processor(staging, config)
    return folder


def as_published(
    tensors: Iterable[tuple[str, Tensor]], config: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """Aya Vision has the older spelling of the names, and Command A Vision the newer."""
    for name, tensor in tensors:
        name = name.replace("vision_tower.", "vision_tower.vision_model.")
        is_text = name.startswith(("model.", "lm_head."))
        if config["model_type"] == "aya_vision":
            yield f"language_model.{name}" if is_text else name, tensor
        elif is_text:
            yield name.replace("model.", "model.language_model.", 1), tensor
        else:
            yield f"model.{name}", tensor


def write_processor(folder: Path, config: Mapping[str, Any], controls: Sequence[str] = ()) -> None:
    import transformers

    spec = parse_spec(config)
    assert spec.vision
    write_byte_tokenizer(folder, spec.vocab_size, [*_IMAGE_TOKENS.values(), *controls])
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **_IMAGE_TOKENS)
    tile = spec.vision.tile_size
    tokens = spec.vision.grid // spec.vision.downsample
    settings = {
        "size": {"height": tile, "width": tile},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    if config["model_type"] == "aya_vision":
        images = transformers.GotOcr2ImageProcessor(**settings)
        processor = transformers.AyaVisionProcessor(images, tokenizer, tile // tokens, tile)
    else:
        images = transformers.Cohere2VisionImageProcessor(patch_size=tokens, **settings)
        processor = transformers.Cohere2VisionProcessor(images, tokenizer)
    processor.chat_template = _TEMPLATE.replace("IMAGE", processor.image_token)
    processor.save_pretrained(folder)
