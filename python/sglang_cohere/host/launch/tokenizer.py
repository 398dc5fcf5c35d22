"""The server's tokenizer, with a Cohere checkpoint's own rules for splitting text."""

import re
from pathlib import Path
from typing import Any

from sglang_cohere.weights.config_file import checkpoint_file

# Unicode keeps this code point for a program's own use.
_MARK = "\ufdd0"


def finish_tokenizer(tokenizer: Any, _given: Any, path: str, revision: str | None = None) -> None:
    """Takes the rules for splitting text from tokenizer.json, and gives back freed memory.

    Why: transformers' CohereTokenizer has Command R's rules, which split numbers into single
    digits. Tiny Aya was trained on groups of three, and gets other ids. The decoder garbles the
    accents of a fine-tune's added tokens, as does that of a GGUF file's tokenizer. Cohere's
    vocabulary is parsed several times, which leaves 0.3 GB in each process.
    Remove when: CohereTokenizer keeps the file's rules and those accents, and is parsed once.
    """
    from sglang_cohere.cpu.memory import release_freed_memory

    _restore_text_splitting(tokenizer, path, revision)
    release_freed_memory()


def _restore_text_splitting(tokenizer: Any, path: str, revision: str | None) -> None:
    from sglang_cohere.weights.gguf.folder import stands_for_gguf

    if stands_for_gguf(Path(path)):
        _keep_accents_of_added_tokens(tokenizer.backend_tokenizer)
        return
    is_coheres = type(tokenizer).__name__.startswith("CohereTokenizer")
    if not is_coheres or not (file := checkpoint_file(str(path), "tokenizer.json", revision)):
        return
    from tokenizers import Tokenizer

    saved = Tokenizer.from_file(str(file))
    tokenizer.backend_tokenizer.normalizer = saved.normalizer
    tokenizer.backend_tokenizer.pre_tokenizer = saved.pre_tokenizer
    _keep_accents_of_added_tokens(tokenizer.backend_tokenizer)


def _keep_accents_of_added_tokens(backend: Any) -> None:
    """The decoder takes the ü of an added token for one byte, unless another character is no byte.

    So such a token gets a mark while it is decoded.
    """
    from tokenizers import Regex, decoders

    added = (token.content for token in backend.get_added_tokens_decoder().values())
    # A single such character is also the token of a byte, which other text needs.
    garbled = [
        re.escape(text)
        for text in added
        if len(text) > 1 and backend.decoder.decode([text]) != text
    ]
    if garbled:
        mark = decoders.Replace(Regex(rf"\A(?=(?:{'|'.join(garbled)})\z)"), _MARK)
        backend.decoder = decoders.Sequence([mark, backend.decoder, decoders.Replace(_MARK, "")])
