"""Refuses requests that would stop the server. SGLang answers each ValueError with a 400."""

from collections.abc import Callable
from typing import Any

from sglang_cohere.chat.limits import check_text_length
from sglang_cohere.host.http.app import has_clients
from sglang_cohere.host.http.checks.batch import check_shape, listed
from sglang_cohere.host.http.checks.logprob import check_batch_logprobs, fit_logprobs
from sglang_cohere.host.http.checks.sampling import check_logprobs, check_sampling
from sglang_cohere.host.launch.plan import plan_of

# The norm squares an embedding's values in float32, where larger ones would overflow.
_LARGEST_EMBEDDING = 1e15


def split_adapter_name(stock: Callable[..., Any], serving: Any, model: str) -> Any:
    """Takes `name:tag` for an adapter only where it can be one.

    Why: SGLang refuses Ollama's names, such as `command-r7b:latest`, for lack of LoRA.
    Remove when: `_parse_model_parameter` asks whether LoRA is on.
    """
    has_adapter = adapter_named_in(model, serving.tokenizer_manager)
    return stock(serving, model) if has_adapter else (model, None)


def adapter_named_in(model: str, manager: Any) -> str | None:
    from sglang.srt.runtime_context import get_lora

    if not (adapter := model.partition(":")[2].strip()) or not get_lora().enable_lora:
        return None
    is_tag = adapter == "latest" and adapter not in manager.lora_registry.get_all_adapters()
    return None if is_tag else adapter


def check_batch(manager: Any, obj: Any) -> None:
    """Checks a request as it arrives, before SGLang copies it for each reply."""
    config = manager.model_config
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


def check_request(manager: Any, request: Any, token_ids: list[int] | None, **_: Any) -> None:
    """Checks one prompt and its settings against the model's sizes, and keeps a single BOS.

    Why: an empty text, an id outside the vocabulary, a misshapen embedding and some settings stop
    the scheduler. Text that starts with a BOS gets a second, and the model never saw two.
    Remove when: `_validate_one_request` checks these, and SGLang adds no second BOS.
    """
    config = manager.model_config
    if not plan_of(config):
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
    is_text = request.text and manager.tokenizer
    if is_text and token_ids and list(token_ids[:2]) == [manager.tokenizer.bos_token_id] * 2:
        del token_ids[0]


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
