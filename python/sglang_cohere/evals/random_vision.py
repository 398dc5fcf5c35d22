"""Vision checkpoints with random weights, and the processor files that go with them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from sglang_cohere.evals.checkpoint import write_checkpoint
from sglang_cohere.evals.random_model import random_tensors, write_byte_tokenizer
from sglang_cohere.spec import SLIDING, CompassTowerSpec, VisionSpec, parse_spec
from sglang_cohere.weights.cache import new_folder

_IMAGE_TOKENS = {
    "image_token": "<|IMG_PATCH|>",
    "boi_token": "<|START_OF_IMG|>",
    "eoi_token": "<|END_OF_IMG|>",
    "img_line_break_token": "<|IMG_LINE_BREAK|>",
}
_COMPASS_TOKENS = {
    "image": "<|IMAGE_PAD|>",
    "video": "<|VIDEO_PAD|>",
    "vision_start": "<|VISION_START|>",
    "vision_end": "<|VISION_END|>",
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


def compass_config(text: Mapping[str, Any], tower: Mapping[str, Any]) -> dict[str, Any]:
    spec = parse_spec(text)
    share = spec.head_dim * 5 // 32
    rule = {"rope_type": "default", "rope_theta": spec.rope_theta, "mrope_interleaved": True}
    rule["mrope_section"] = [spec.head_dim // 2 - 2 * share, share, share]
    own = {
        key: text[key]
        for key in text.keys() - {"architectures", "rope_theta", "sliding_window_pattern"}
    }
    own |= {"model_type": "cohere_compass_text", "layer_types": spec.config_fields()["layer_types"]}
    # The published file has the last two entries too, which nothing reads.
    own["rope_parameters"] = {
        SLIDING: rule,
        "full_attention": None,
        "rope_type": "default",
        "rope_theta": 10000.0,
    }
    return {
        "architectures": ["CohereCompassForConditionalGeneration"],
        "model_type": "cohere_compass",
        "dtype": text["dtype"],
        "tie_word_embeddings": spec.tied_head,
        **{f"{name}_token_id": IMAGE_TOKEN_ID + n for n, name in enumerate(_COMPASS_TOKENS)},
        "text_config": dict(sorted(own.items())),
        "vision_config": {
            "model_type": "cohere_compass_vision",
            "out_hidden_size": spec.hidden_size,
            **tower,
        },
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
        is_compass = config["model_type"] == "cohere_compass"
        name = name.replace(
            "vision_tower.", "visual." if is_compass else "vision_tower.vision_model."
        )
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
    if isinstance(spec.vision, CompassTowerSpec):
        write_byte_tokenizer(folder, spec.vocab_size, [*_COMPASS_TOKENS.values(), *controls])
        _write_compass_processor(folder, spec.vision)
        return
    assert isinstance(spec.vision, VisionSpec)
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


def _write_compass_processor(folder: Path, spec: CompassTowerSpec) -> None:
    import transformers

    token_pixels = (spec.patch_size * spec.downsample) ** 2
    settings = {
        "patch_size": spec.patch_size,
        "merge_size": spec.downsample,
        "temporal_patch_size": spec.frames,
    }
    size = {"shortest_edge": 4 * token_pixels, "longest_edge": 16384 * token_pixels}
    images = transformers.CohereCompassImageProcessor(
        size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3, **settings
    )
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    marked = "{vision_start}{image}{vision_end}".format(**_COMPASS_TOKENS)
    videos = transformers.CohereCompassVideoProcessor(**settings)
    transformers.CohereCompassProcessor(
        images, tokenizer, videos, _TEMPLATE.replace("IMAGE", marked)
    ).save_pretrained(folder)
