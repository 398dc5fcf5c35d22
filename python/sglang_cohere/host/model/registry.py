"""Puts our model classes in the place of SGLang's."""

import pkgutil
from collections.abc import Callable
from typing import Any

from sglang_cohere.host.architectures import ARCHITECTURES, OUR_IMPLEMENTATIONS, is_ours
from sglang_cohere.host.attaching import require_attached


def choose_model(stock: Callable[[Any], tuple[type, str]], model_config: Any) -> tuple[type, str]:
    """Answers for a Cohere model, unless the user asked for another implementation.

    Why: SGLang's own Cohere class would serve, and its registry imports every built-in model,
    which takes seconds.
    Remove when: SGLang has an entry-point group for models.
    """
    if not is_ours(model_config.hf_config) or model_config.model_impl not in OUR_IMPLEMENTATIONS:
        return stock(model_config)
    require_attached()
    name = next(name for name in model_config.hf_config.architectures if name in ARCHITECTURES)
    return pkgutil.resolve_name(f"sglang_cohere.models.{ARCHITECTURES[name]}:{name}"), name


def choose_processor(stock: Callable[..., Any], hf_config: Any, model_config: Any = None) -> Any:
    """Gives our vision classes our image processor.

    Why: SGLang has none for Aya Vision, and its other one ignores EXIF and `detail`.
    Remove when: SGLang has an entry-point group for processors.
    """
    from sglang.srt.runtime_context import get_model

    if not is_ours(hf_config) or get_model().model_impl not in OUR_IMPLEMENTATIONS:
        return stock(hf_config, model_config)
    from sglang_cohere.host.http.image_processor import ImageProcessor

    return ImageProcessor


class _AyaVision:
    """mlx-vlm's files name a processor class that transformers lacks, so the name is not read."""

    model_type = "aya_vision"

    @staticmethod
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        from transformers import AyaVisionProcessor

        return AyaVisionProcessor.from_pretrained(*args, **kwargs)


def offer_processors() -> None:
    from sglang.srt.multimodal.customized_mm_processor_utils import register_customized_processor

    register_customized_processor(_AyaVision)(_AyaVision)
