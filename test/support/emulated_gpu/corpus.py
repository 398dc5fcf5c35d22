"""In the place of NGRAM's corpus: its drafts always branch, so index and depth differ."""

import numpy as np

_MATCH = 3


class BranchingCorpus:
    def __init__(self, draft_token_num, **_):
        self._width = draft_token_num
        self._next = {}

    def batch_put(self, sequences):
        for tokens in sequences:
            for end in range(_MATCH, len(tokens)):
                self._next[tuple(tokens[end - _MATCH : end])] = tokens[end]

    def batch_get(self, _, sequences, *__):
        tokens, masks = zip(*map(self._tree, sequences), strict=True)
        return np.concatenate(tokens), np.concatenate(masks)

    def _tree(self, sequence):
        """Each guess comes after a wrong sibling."""
        text = list(sequence)
        tokens = [sequence[-1]]
        sees = np.eye(self._width, dtype=np.int64)
        parent = 0
        for index in range(1, self._width):
            guess = self._next.get(tuple(text[-_MATCH:]), 3)
            sees[index] |= sees[parent]
            tokens.append(guess ^ index % 2)
            if index % 2 == 0:
                parent = index
                text.append(guess)
        return np.array(tokens), sees.ravel()

    def __getattr__(self, _):
        return lambda *_, **__: None
