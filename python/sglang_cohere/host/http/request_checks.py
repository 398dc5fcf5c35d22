"""Refuses requests that would stop the server. SGLang answers each ValueError with a 400."""

from collections.abc import Sequence
from typing import Any

from sglang_cohere.chat.limits import check_text_length
from sglang_cohere.host.architectures import is_ours
from sglang_cohere.host.http.app import running_app
from sglang_cohere.host.http.batch_checks import check_shape, listed
from sglang_cohere.host.http.limits import MAX_BODY_BYTES
from sglang_cohere.host.http.sampling_checks import check_logprobs, check_sampling

# The norm squares an embedding's values in float32, where larger ones would overflow.
_LARGEST_EMBEDDING = 1e15


def limit_bodies(_: None, manager: Any) -> None:
    """Answers 413 to a body that is too large, without reading it.

    Why: SGLang holds and parses a body of any size.
    Remove when: SGLang has a flag for this limit.
    """
    if is_ours(manager.model_config.hf_config) and (app := running_app()):
        from starlette.middleware.body_limit import RequestBodyLimitMiddleware

        # With several workers the app has started by now, and takes no more middleware.
        stack = app.router.middleware_stack
        app.router.middleware_stack = RequestBodyLimitMiddleware(stack, MAX_BODY_BYTES)


def check_batch(manager: Any, obj: Any, *_: Any, **__: Any) -> None:
    """Checks a request as it arrives, before SGLang copies it for each reply.

    Why: a large `n` or a huge text stalls every other request, and a misshapen field stops the
    scheduler or gets a 500.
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
            check_text_length(text, config.context_len)
    check_shape(obj)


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
    check_sampling(request.sampling_params, config.vocab_size)
    if hasattr(request, "top_logprobs_num"):
        check_logprobs(request, config.vocab_size)


def _check_embeddings(rows: Any, config: Any) -> None:
    import torch

    needed = f"input_embeds needs one list of {config.hidden_size} finite numbers for each token"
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
            f"input_embeds has {len(values)} tokens, which leaves no room in the context of "
            f"{config.context_len}."
        )
