"""Tells the prefix cache where a later request is likely to leave this one."""

import itertools
from typing import Any

import numpy as np
from sglang.srt.mem_cache.radix_cache import RadixKey

from sglang_cohere.chat.markers import END_OF_TURN, USER

_RECENT_TURNS = 4
# A client that writes a reply again, or drops its thinking, leaves at one of these.
_LAST_TURNS = 2


def keep_branch_points(_: None, cache: Any, req: Any, *, up_to: int, **__: Any) -> None:
    """Counts the window before the system prompt's end, and before recent turns', as just used.

    Why: a full pool gives up the sliding layers' oldest keys first. Those are the system prompt's,
    and a new session then reads all of it again.
    Remove when: a request can name the positions whose windows should stay.
    """
    if not req.tokenizer or not any(up_to > window for _, window in cache.window_lengths()):
        return
    tokens = req.full_untruncated_fill_ids
    if points := branch_points(np.array(tokens[:up_to]), req.tokenizer):
        for length in (*points, up_to):
            cache.touch_prefix(RadixKey.from_req(req, tokens, limit=length))


def branch_points(tokens: np.ndarray, tokenizer: Any) -> list[int]:
    """The lengths of the prefixes that are worth a window, with the most valuable last."""
    end_of_turn, user = tokenizer.convert_tokens_to_ids([END_OF_TURN, USER])
    is_coheres = user not in (None, tokenizer.unk_token_id)
    ends = np.flatnonzero(tokens == (end_of_turn if is_coheres else tokenizer.eos_token_id)) + 1
    # Cohere's templates write the system prompt as several turns.
    first_question = next(itertools.chain(np.flatnonzero(tokens == user), [len(tokens)]))
    system = ends[ends <= first_question][-1:] if is_coheres else ends[:1]
    earlier = ends[ends < len(tokens)]
    order = (earlier[-_RECENT_TURNS:-_LAST_TURNS], system, earlier[-_LAST_TURNS:])
    return np.concatenate(order).tolist()
