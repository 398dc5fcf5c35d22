"""Refuses requests that would stop the server. SGLang answers each ValueError with a 400."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from sglang_cohere.chat.limits import check_text_length
from sglang_cohere.host.architectures import is_ours
from sglang_cohere.host.attaching import attach_now
from sglang_cohere.host.http.app import has_clients, running_app
from sglang_cohere.host.http.checks.batch import check_shape, listed
from sglang_cohere.host.http.checks.logprob import check_batch_logprobs, fit_logprobs
from sglang_cohere.host.http.checks.sampling import check_logprobs, check_sampling
from sglang_cohere.host.http.limits import MIN_TOKENISED
from sglang_cohere.host.manifest import Need

# The norm squares an embedding's values in float32, where larger ones would overflow.
_LARGEST_EMBEDDING = 1e15


def limit_inputs(_: None, manager: Any) -> None:
    """Refuses a body or a text that is far too large, before it is parsed or tokenised.

    Why: SGLang parses a body and tokenises a text of any size, in up to 200 times that memory.
    Remove when: SGLang has flags for these limits.
    """
    config = manager.model_config
    if not is_ours(config.hf_config) or not (app := running_app()):
        return
    from sglang_cohere.host.http.bodies import BodyGuard

    attach_now(Need.HTTP)
    # With several workers the app has started by now, and takes no more middleware.
    stack = app.router.middleware_stack
    app.router.middleware_stack = BodyGuard(stack, config.context_len, config.is_multimodal)
    if manager.tokenizer and not manager.allow_auto_truncate:
        _limit_encoding(manager.tokenizer, max(config.context_len, MIN_TOKENISED))


def _limit_encoding(tokenizer: Any, context_length: int) -> None:
    encode = tokenizer.encode

    @functools.wraps(encode)
    def encode_within_limit(text: Any, *args: Any, **options: Any) -> Any:
        if isinstance(text, str):
            check_text_length([text], context_length, lambda piece: len(encode(piece)))
        return encode(text, *args, **options)

    tokenizer.encode = encode_within_limit


def split_adapter_name(stock: Callable[..., Any], serving: Any, model: str) -> Any:
    """Takes `name:tag` for an adapter only where it can be one.

    Why: SGLang refuses Ollama's names, such as `command-r7b:latest`, for lack of LoRA.
    Remove when: `_parse_model_parameter` asks whether LoRA is on.
    """
    from sglang.srt.runtime_context import get_lora

    base, adapter = stock(serving, model)
    if not adapter or not get_lora().enable_lora:
        return model, None
    is_loaded = adapter in serving.tokenizer_manager.lora_registry.get_all_adapters()
    return (model, None) if adapter == "latest" and not is_loaded else (base, adapter)


def check_batch(manager: Any, obj: Any, *_: Any, **__: Any) -> None:
    """Checks a request as it arrives, before SGLang copies it for each reply.

    Why: a large `n`, a huge text or millions of logprobs stall every other request, and a
    misshapen field stops the scheduler or gets a 500.
    Remove when: `normalize_batch_and_arguments` bounds and checks these.
    """
    config = manager.model_config
    if not is_ours(config.hf_config):
        return
    if not config.is_generation and hasattr(obj, "return_logprob"):
        raise ValueError("This server was started with --is-embedding, so it writes no text.")
    if obj.contains_mm_input() and not config.is_multimodal:
        raise ValueError("This model takes no images, audio or video.")
    for text in listed(obj.text) if not manager.allow_auto_truncate else ():
        if isinstance(text, str):
            count = manager.tokenizer and (lambda piece: len(manager.tokenizer.encode(piece)))
            check_text_length([text], config.context_len, count)
    check_shape(obj)
    _check_labels(getattr(obj, "custom_labels", None))
    if hasattr(obj, "top_logprobs_num") and has_clients(manager):
        check_batch_logprobs(manager, obj)


def check_request(manager: Any, request: Any, token_ids: Sequence[int] | None, **_: Any) -> None:
    """Checks one prompt and its settings against the model's sizes.

    Why: an empty prompt, an id past the vocabulary, a misshapen embedding and some settings stop
    the scheduler, and a negative id reads another token.
    Remove when: `_validate_one_request` checks them.
    """
    config = manager.model_config
    if not is_ours(config.hf_config):
        return
    if (embeds := getattr(request, "input_embeds", None)) is not None:
        if config.is_multimodal:
            raise ValueError("A vision model takes text and images, not input_embeds.")
        _check_embeddings(embeds, config)
    elif not token_ids and not (getattr(request, "session_params", None) or {}).get("id"):
        raise ValueError("The prompt is empty.")
    for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token_id < config.vocab_size:
            raise ValueError(
                f"The prompt holds token id {token_id}, but the vocabulary runs from 0 to "
                f"{config.vocab_size - 1}."
            )
    overrides = request.positional_embed_overrides
    if overrides is not None and not hasattr(overrides, "positions"):
        raise ValueError("positional_embed_overrides cannot be sent as JSON.")
    if overrides is not None:
        _check_embeddings(overrides.embeds.tolist(), config, "An embedding override")
    defaults = manager.preferred_sampling_params or {}
    check_sampling({**defaults, **request.sampling_params}, config.vocab_size)
    if hasattr(request, "top_logprobs_num"):
        check_logprobs(request, config.vocab_size)
        if has_clients(manager):
            fit_logprobs(manager, request, token_ids)


def _check_labels(labels: Any) -> None:
    """A label that the metrics do not know would end the loop that receives every reply."""
    from sglang.srt.runtime_context import get_observability

    flags = get_observability()
    allowed = flags.tokenizer_metrics_allowed_custom_labels or ()
    if labels and flags.enable_metrics and (unknown := sorted(set(labels) - set(allowed))):
        raise ValueError(
            f"custom_labels has {unknown}, which is not among "
            "--tokenizer-metrics-allowed-custom-labels."
        )


def _check_embeddings(rows: Any, config: Any, name: str = "input_embeds") -> None:
    import torch

    needed = f"{name} needs one list of {config.hidden_size} finite numbers for each token"
    try:
        values = torch.tensor(rows, dtype=config.dtype)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{needed}: {error}") from error
    if values.shape[1:] != (config.hidden_size,):
        raise ValueError(f"{needed}, but has shape {tuple(values.shape)}.")
    if not (values.float().abs() < _LARGEST_EMBEDDING).all():
        raise ValueError(f"{needed}, but holds one that is huge or not finite in {config.dtype}.")
    if len(values) >= config.context_len:
        raise ValueError(
            f"{name} has {len(values)} tokens, which leaves no room in the context of "
            f"{config.context_len}."
        )
