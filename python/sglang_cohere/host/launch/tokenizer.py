"""The server's tokenizer, with a Cohere checkpoint's own rules for splitting text."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang_cohere.weights.config_file import checkpoint_file

# Unicode keeps this code point for a program's own use.
_MARK = "\ufdd0"
# The tokenizer that was loaded last, under its arguments and the times of its files.
_latest: dict[str, Any] = {}


def load_tokenizer(
    stock: Callable[..., Any],
    tokenizer_name: str,
    *args: Any,
    serves_cohere: bool = False,
    **options: Any,
) -> Any:
    """Loads a Cohere tokenizer once in a process, with the rules of its tokenizer.json.

    Why: transformers' CohereTokenizer has Command R's rules, which split numbers into single
    digits. Tiny Aya was trained on groups of three, and gets other ids. The decoder garbles the
    accents of a fine-tune's added tokens. SGLang loads the tokenizer four times for a server, and
    each load parses Cohere's vocabulary several times, which is most of a start.
    Remove when: CohereTokenizer keeps the file's rules and those accents, and is parsed once.
    """
    from sglang_cohere.cpu.memory import release_freed_memory
    from sglang_cohere.weights.gguf.folder import stands_for_gguf

    path = str(tokenizer_name)
    times = {file.name: file.stat().st_ctime_ns for file in Path(path).glob("*") if file.is_file()}
    key = repr((path, args, sorted(options.items()), times))
    if key not in _latest:
        is_gguf = stands_for_gguf(Path(path))
        if is_gguf and options.get("tokenizer_backend") != "fastokens":
            tokenizer = _load_from_gguf_folder(path)
        else:
            tokenizer = stock(tokenizer_name, *args, **options)
        is_coheres = type(tokenizer).__name__.startswith("CohereTokenizer")
        if is_coheres:
            _restore_text_splitting(
                tokenizer, options.get("revision") or options.get("tokenizer_revision")
            )
        if is_coheres or is_gguf:
            _keep_accents_of_added_tokens(tokenizer)
        elif not serves_cohere:
            return tokenizer
        release_freed_memory()
        _latest.clear()
        _latest[key] = tokenizer
    # Callers set a chat template and wrap `encode`. The copies share the vocabulary.
    return copy.copy(_latest[key])


def served_tokenizer(serving: Any, model: Any) -> Any:
    """Loads the tokenizer as SGLang's processes do, given their flags for serving and the model."""
    from sglang.srt.hf_transformers.tokenizer import get_tokenizer

    return get_tokenizer(
        serving.tokenizer_path,
        tokenizer_mode=serving.tokenizer_mode,
        trust_remote_code=model.trust_remote_code,
        revision=model.revision,
        tokenizer_backend=serving.tokenizer_backend,
        serves_cohere=True,  # The checkpoint may name a generic class of tokenizer.
    )


def _load_from_gguf_folder(path: str) -> Any:
    """SGLang would load it twice more, in the hope of a class that is not the generic one."""
    from sglang.srt.hf_transformers.tokenizer import _apply_post_load_fixes
    from transformers import PreTrainedTokenizerFast

    return _apply_post_load_fixes(PreTrainedTokenizerFast.from_pretrained(path), path, None)


def _restore_text_splitting(tokenizer: Any, revision: str | None) -> None:
    from tokenizers import Tokenizer

    if file := checkpoint_file(str(tokenizer.name_or_path), "tokenizer.json", revision):
        saved = Tokenizer.from_file(str(file))
        tokenizer.backend_tokenizer.normalizer = saved.normalizer
        tokenizer.backend_tokenizer.pre_tokenizer = saved.pre_tokenizer


def _keep_accents_of_added_tokens(tokenizer: Any) -> None:
    """The decoder takes the ü of an added token for one byte, unless another character is no byte.

    So such a token gets a mark while it is decoded.
    """
    from tokenizers import Regex, decoders

    backend = tokenizer.backend_tokenizer
    added = (token.content for token in backend.get_added_tokens_decoder().values())
    # A single such character is also the token of a byte, which other text needs.
    garbled = [
        re.escape(text)
        for text in added
        if len(text) > 1 and backend.decoder.decode([text]) != text
    ]
    if garbled:
        # SGLang would no longer see this in the decoder, and give logprobs no true bytes.
        tokenizer.is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        mark = decoders.Replace(Regex(rf"\A(?=(?:{'|'.join(garbled)})\z)"), _MARK)
        backend.decoder = decoders.Sequence([mark, backend.decoder, decoders.Replace(_MARK, "")])
