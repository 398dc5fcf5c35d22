"""The shape of a request as it arrives: its prompts, and the fields that go with each."""

from collections.abc import Mapping
from typing import Any

from sglang_cohere.chat.limits import check_nesting
from sglang_cohere.host.http.limits import MAX_REPLIES

# One value for all prompts, or a list with one for each prompt of a batch.
_FOR_EACH_PROMPT = (
    "bootstrap_host",
    "bootstrap_pair_key",
    "bootstrap_port",
    "bootstrap_room",
    "custom_logit_processor",
    "decode_tp_size",
    "logprob_start_len",
    "lora_id",
    "lora_path",
    "return_hidden_states",
    "return_logprob",
    "return_sampling_mask",
    "rid",
    "sampling_logprobs_mode",
    "sampling_params",
    "top_logprobs_num",
)
_SESSION_TYPES = {"id": str, "rid": str, "offset": int, "replace": bool}
_SESSION_TYPES["drop_previous_output"] = bool


def check_shape(request: Any) -> None:
    prompts, is_batch = count_prompts(request)
    lists = {name: getattr(request, name, None) for name in _FOR_EACH_PROMPT}
    if (wanted := getattr(request, "token_ids_logprob", None)) and isinstance(wanted[0], list):
        lists["token_ids_logprob"] = wanted
    for name, value in lists.items():
        if isinstance(value, list) and (not is_batch or len(value) != prompts):
            raise ValueError(f"{name} must be one value, or one for each prompt of a batch.")
    for settings in listed(request.sampling_params or {}):
        check_nesting(settings.get("custom_params"))
        for n in (settings.get("n", 1), settings.get("beam_width") or 1):
            if not isinstance(n, int) or not 1 <= n * prompts <= MAX_REPLIES:
                raise ValueError(
                    f"The request asks for {n} replies to each of {prompts} prompts; it may ask "
                    f"for 1 to {MAX_REPLIES} in all."
                )
    if session := getattr(request, "session_params", None):
        _check_session(session, request)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def count_prompts(request: Any) -> tuple[int, bool]:
    """Returns the number of prompts, and whether they came as a batch."""
    ids = request.input_ids
    embeds = getattr(request, "input_embeds", None)
    if request.text is not None:
        if request.text == [] or not (all(listed(request.text)) or request.contains_mm_input()):
            raise ValueError("The prompt is empty.")
        return len(listed(request.text)), isinstance(request.text, list)
    if ids is None and embeds is not None:
        if not embeds or not embeds[0]:
            raise ValueError("input_embeds is empty.")
        return (len(embeds), True) if isinstance(embeds[0][0], list) else (1, False)
    return (len(ids), True) if ids and not isinstance(ids[0], int) else (1, False)


def _check_session(session: Mapping[str, Any], request: Any) -> None:
    for key, value in session.items():
        if key not in _SESSION_TYPES:
            raise ValueError(f"session_params has no {key}.")
        if value is not None and type(value) is not _SESSION_TYPES[key]:
            raise ValueError(f"session_params.{key} must be a {_SESSION_TYPES[key].__name__}.")
    if abs(session.get("offset") or 0) >= 2**31:
        raise ValueError("session_params.offset lies outside any prompt.")
    if request.input_embeds is not None:
        raise ValueError("A session takes text or input_ids, not input_embeds.")
