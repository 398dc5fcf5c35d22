"""Makes the drafts of SGLang's NGRAM worker the chains that a breadth of 1 promises."""

from typing import Any

import numpy as np


def keep_deepest_branch(
    drafts: tuple[np.ndarray, np.ndarray], worker: Any, *_: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Puts each tree's deepest branch first, and makes every token follow the one before it.

    Why: matches of different lengths still branch. Some backends then ignore the tree, and the
    triton one counts the window by a token's index instead of its depth.
    Remove when: the corpus returns chains for a breadth of 1.
    """
    width = worker.draft_token_num
    tokens = drafts[0].reshape(-1, width)
    sees = drafts[1].reshape(-1, width, width)
    on_branch = sees[np.arange(len(sees)), sees.sum(2).argmax(1)].astype(bool)
    order = np.argsort(~on_branch, axis=1, kind="stable")
    return np.take_along_axis(tokens, order, 1).ravel(), np.tril(np.ones_like(sees)).ravel()
