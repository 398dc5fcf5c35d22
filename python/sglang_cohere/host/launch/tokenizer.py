"""The server's tokenizer, with a Cohere checkpoint's own rules for splitting text."""

import re
from pathlib import Path
from typing import Any

from sglang_cohere.host.architectures import is_ours
from sglang_cohere.weights.config_file import checkpoint_file

# Unicode keeps this code point for a program's own use.
_MARK = "\ufdd0"


def restore_text_splitting(_: None, tokenizer: Any, path: str, revision: str | None = None) -> None:
    """Takes the normaliser and the pre-tokenizer from tokenizer.json.

    Why: transformers' CohereTokenizer replaces both with Command R's, which splits numbers into
    single digits. Tiny Aya was trained on groups of three, and gets other ids. Its decoder also
    garbles the accents of a fine-tune's added tokens, as does that of a GGUF file's tokenizer.
    Remove when: CohereTokenizer keeps the file's pre-tokenizer, and those accents.
    """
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


def release_parsed_vocabulary(*_: Any, **__: Any) -> None:
    """Gives back the memory that loading a tokenizer has freed.

    Why: Cohere's vocabulary is parsed several times, which leaves 0.3 GB in each process.
    Remove when: SGLang trims its heap after the start.
    """
    from sglang_cohere.cpu.memory import release_freed_memory

    release_freed_memory()


def drop_second_bos(manager: Any, request: Any, token_ids: list[int] | None, **_: Any) -> None:
    """Keeps one BOS where the text of a raw prompt brings its own.

    Why: the tokenizer adds another, and the model was never trained on two.
    Remove when: SGLang adds no special token that the text has already.
    """
    is_text = is_ours(manager.model_config.hf_config) and request.text and manager.tokenizer
    if is_text and token_ids and list(token_ids[:2]) == [manager.tokenizer.bos_token_id] * 2:
        del token_ids[0]


def served_tokenizer() -> Any:
    """The tokenizer that this server uses, or None if it runs without one and has none."""
    from sglang.srt.managers.detokenizer_manager import get_tokenizer
    from sglang.srt.runtime_context import get_model, get_serving

    flags = get_serving()
    model = get_model()
    if flags.skip_tokenizer_init and not checkpoint_file(
        flags.tokenizer_path, "tokenizer.json", model.revision
    ):
        return None
    return get_tokenizer(
        flags.tokenizer_path,
        tokenizer_mode=flags.tokenizer_mode,
        trust_remote_code=model.trust_remote_code,
        revision=model.revision,
    )
