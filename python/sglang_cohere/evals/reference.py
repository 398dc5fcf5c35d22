"""transformers as the reference for logprobs."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sglang_cohere.evals.reference_config import reference_config

Images = Tensor | Mapping[str, Any]
"""Tiles, or all that a processor has returned."""
_IMAGE_INPUTS = ("pixel_values", "image_grid_thw")
# Version 5.19 gives Compass's rotary pairs the wrong frequencies, and this one is right.
_RIGHT_FOR_COMPASS = "5.27.1"


class Reference:
    def __init__(
        self,
        model: str | Path,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
        **overrides: Any,
    ) -> None:
        """`overrides` are config keys, as --json-model-override-args takes them."""
        from packaging.version import Version
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, __version__

        config = reference_config(model, overrides)
        text = config.get_text_config()
        if text.model_type in ("cohere", "cohere2") and getattr(text, "rms_norm_eps", None):
            raise ValueError(f"transformers ignores the rms_norm_eps of a {text.model_type} model.")
        is_compass = config.model_type == "cohere_compass"
        if is_compass and Version(__version__) < Version(_RIGHT_FOR_COMPASS):
            raise ValueError(
                f"transformers {__version__} may compute Cohere Compass wrongly. Run this against "
                f"the server from an environment with transformers {_RIGHT_FOR_COMPASS} or newer."
            )
        if text.model_type.startswith("cohere2"):
            # transformers counts a token's own key as part of the window.
            text.sliding_window += 1
        loader = AutoModelForCausalLM if text is config else AutoModelForImageTextToText
        spread = {"device_map": device} if device == "auto" else {}
        if text.model_type == "cohere2_moe":
            spread["experts_implementation"] = "eager"  # Its faster ones need round sizes.
        # Newer versions would fetch kernels from the Hub, and a reference is plain PyTorch.
        self.model = loader.from_pretrained(
            model, config=config, dtype=dtype, use_kernels=False, **spread
        )
        if text is not config and not is_compass:
            # Its vision classes put a head of their own on the text model, and lose the scale.
            self.model.lm_head.register_forward_hook(lambda *call: call[-1] * text.logit_scale)
        if device not in ("cpu", "auto"):
            self.model.to(device)
        is_emulated = device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
        if dtype == torch.bfloat16 and is_emulated:
            for module in self.model.modules():
                if isinstance(module, nn.Linear):
                    module.forward = functools.partial(_sum_in_float32, module)  # type: ignore[method-assign]

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int], images: Images | None = None) -> Tensor:
        """[position, vocabulary]: the distribution of the token after each position."""
        return self.logits(token_ids, range(len(token_ids)), images).log_softmax(-1)

    @torch.no_grad()
    def logits(
        self, token_ids: Sequence[int], positions: Sequence[int], images: Images | None = None
    ) -> Tensor:
        tokens, kept = (torch.tensor(x, device=self.model.device) for x in ([token_ids], positions))
        output = self.model(
            tokens, logits_to_keep=kept, use_cache=False, **self._images(images, tokens)
        )
        return output.logits[0].float().cpu()

    @contextlib.contextmanager
    def with_window(self, window: int | None) -> Iterator[None]:
        """Another window for a while, counted as the server counts it. None changes nothing."""
        with contextlib.ExitStack() as stack:
            if window is not None:
                config = self.model.config.get_text_config()
                stack.callback(setattr, config, "sliding_window", config.sliding_window)
                config.sliding_window = window + 1
            yield

    @torch.no_grad()
    def next_logprobs(self, prompts: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """The distribution after each prompt. The start that all share is computed once."""
        shared = shared_start(prompts)
        cache = None
        if shared:
            cache = self.model(torch.tensor([shared]), logits_to_keep=1).past_key_values
        for prompt in prompts:
            rest = torch.tensor([prompt[len(shared) :]])
            output = self.model(rest, past_key_values=copy.deepcopy(cache), logits_to_keep=1)
            yield output.logits[0, -1].float().log_softmax(-1)

    def _images(self, images: Images | None, tokens: Tensor) -> dict[str, Tensor]:
        if images is None:
            return {}
        named = {"pixel_values": images} if isinstance(images, Tensor) else dict(images)
        inputs = {key: named[key].to(tokens.device) for key in _IMAGE_INPUTS if key in named}
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (tokens == self.model.config.image_token_id).int()
        return inputs


def shared_start(prompts: Sequence[Sequence[int]]) -> list[int]:
    """The tokens that all prompts begin with. Each keeps at least one of its own."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return [ids[0] for ids in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns)]


def _sum_in_float32(layer: nn.Linear, x: Tensor) -> Tensor:
    """A bfloat16 product's own arithmetic, which PyTorch emulates far more slowly."""
    bias = None if layer.bias is None else layer.bias.float()
    return nn.functional.linear(x.float(), layer.weight.float(), bias).to(x.dtype)
