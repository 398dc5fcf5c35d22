"""Chooses the classes that prepare a vision model's images."""

from collections.abc import Callable
from typing import Any

from sglang_cohere.host.architectures import OUR_IMPLEMENTATIONS, is_ours


def choose_processor(stock: Callable[..., Any], hf_config: Any, model_config: Any = None) -> Any:
    """Gives our vision classes our image processor.

    Why: SGLang has none for Aya Vision, and its other one ignores `detail`.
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
