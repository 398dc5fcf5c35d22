"""Bounds a request's positions times the logprobs at each, which is what costs memory and time."""

from collections.abc import Sequence
from typing import Any

from sglang_cohere.host.http.checks.batch import count_prompts, listed
from sglang_cohere.host.http.limits import MAX_LOGPROBS

# SGLang's, for a request to /generate that gives none.
_DEFAULT_NEW_TOKENS = 128


def check_batch_logprobs(manager: Any, request: Any) -> None:
    """Counts a batch before SGLang copies it, and before any prompt of it is sent on."""
    prompts, is_batch = count_prompts(request)
    count = 0
    for index in range(prompts):
        asked = _Asked(manager, request, index if is_batch else None)
        if prompts == 1:
            # `fit_logprobs` counts a lone prompt, once its images have become tokens.
            count += asked.at_each_position
        elif asked.at_each_position or asked.in_rows:
            length = _length(manager, request, index) if asked.start >= 0 else 0
            count += asked.for_prompt(length) + asked.for_reply(length)
        _check(count)


def fit_logprobs(manager: Any, request: Any, token_ids: Sequence[int] | None) -> None:
    """Counts one prompt. A reply that has no length of its own may use what the limit leaves."""
    asked = _Asked(manager, request, None)
    length = len(token_ids or request.input_embeds or ())
    for_prompt = asked.for_prompt(length)
    count = for_prompt + asked.for_reply(length)
    if count > MAX_LOGPROBS and asked.new_tokens is None:
        _check(for_prompt + asked.at_each_position)
        left = (MAX_LOGPROBS - for_prompt) // asked.at_each_position
        request.sampling_params["max_new_tokens"] = left
    else:
        _check(count)


class _Asked:
    """The logprobs that one prompt asks for, over all of its replies."""

    def __init__(self, manager: Any, request: Any, index: int | None) -> None:
        def field(name: str, is_list: bool = False) -> Any:
            value: Any = getattr(request, name, None)
            is_split = isinstance(value, list) and value and isinstance(value[0], list) == is_list
            return value[index] if is_split and index is not None else value

        settings = {**(manager.preferred_sampling_params or {}), **(field("sampling_params") or {})}
        width = len(field("token_ids_logprob", is_list=True) or ())
        if field("return_logprob"):
            width += max(field("top_logprobs_num") or 0, 0)
        if field("return_sampling_mask") and isinstance(top_k := settings.get("top_k"), int):
            width += max(top_k, 0)
        beams = settings.get("beam_width")
        self.at_each_position = width * max(settings.get("n", 1), beams or 1)
        rows = getattr(request, "token_ids_logprob_rows", None) or ()
        self.in_rows = len(rows) * max(map(len, rows), default=0)
        start = field("logprob_start_len")
        self.start = -1 if start is None else start
        default = None if settings.get("use_remaining_context") else _DEFAULT_NEW_TOKENS
        self.new_tokens = settings.get("max_new_tokens", default)
        self._chosen = field("multi_item_delimiter_indices", is_list=True) or field(
            "token_indices_to_pool", is_list=True
        )
        self._continues_session = bool(request.session_params)
        self._context = manager.max_req_input_len

    def for_prompt(self, length: int) -> int:
        # Only the scheduler knows how long a session's earlier turns are.
        length = self._context if self._continues_session else min(length, self._context)
        positions = max(length - self.start, 0) if self.start >= 0 else 0
        return self.in_rows + self.at_each_position * (len(self._chosen or ()) or positions)

    def for_reply(self, prompt_length: int) -> int:
        positions = self._context - prompt_length
        if isinstance(self.new_tokens, int):
            positions = min(positions, self.new_tokens)
        # A request that only scores still gets the logprobs of the next token.
        return self.at_each_position * max(positions, 1)


def _length(manager: Any, request: Any, index: int) -> int:
    if request.contains_mm_input():
        return manager.max_req_input_len
    if request.text is not None and manager.tokenizer:
        return len(manager.tokenizer.encode(listed(request.text)[index]))
    return len((request.text or request.input_ids or request.input_embeds)[index])


def _check(count: int) -> None:
    if count > MAX_LOGPROBS:
        raise ValueError(
            f"The request asks for at least {count:,} logprobs; the limit is {MAX_LOGPROBS:,}. "
            "That is its positions, over all prompts and replies, times the top logprobs and "
            "token ids at each. Ask for fewer at each position, lower max_tokens or n, raise "
            "logprob_start_len, or split the batch."
        )
