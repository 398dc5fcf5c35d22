"""The tokenizer and the chat templates, from a GGUF header."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from sglang_cohere.weights.errors import CheckpointError

_CONTROL = 3
_USER_DEFINED = 4
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# Tiny Aya cuts numbers into threes from the right, and then words as GPT-4o does.
_THOUSANDS = r"\d{1,3}(?=(?:\d{3})*\b)"
_WORDS = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def write_tokenizer(fields: Mapping[str, Any], folder: Path) -> None:
    """Raises CheckpointError for a tokenizer that we would not reproduce."""
    try:
        _write(fields, folder)
    except CheckpointError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise _unusable(f"has a malformed tokenizer ({error!r})") from error


def _write(fields: Mapping[str, Any], folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    own = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
    if own.get("model") != "gpt2" or "tokens" not in own:
        raise _unusable(f"holds no byte-level BPE tokenizer (its model is {own.get('model')!r})")
    tokens = own["tokens"]
    named = {
        f"{name}_token": tokens[index]
        for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"), ("unk", "unknown"))
        if 0 <= (index := own.get(f"{key}_token_id", -1)) < len(tokens)
    }
    tokenizer = _tokenizer(own)
    # llama.cpp adds a BOS only where the file says so.
    ends = [named.get(f"{n}_token") if own.get(f"add_{n}_token") else None for n in ("bos", "eos")]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[piece for piece in (ends[0], "$A", ends[1]) if piece],
        special_tokens=[(token, tokens.index(token)) for token in set(ends) if token],
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=_templates(fields),
        clean_up_tokenization_spaces=False,
        **named,
    ).save_pretrained(folder)


def _tokenizer(own: Mapping[str, Any]) -> Tokenizer:
    tokens = own["tokens"]
    merges = [tuple(merge.split(" ", 1)) for merge in own.get("merges", ())]
    try:
        tokenizer = Tokenizer(models.BPE({t: index for index, t in enumerate(tokens)}, merges))
    except Exception as error:  # The library raises nothing more specific.
        raise _unusable(f"has merges that do not fit its tokens ({error})") from error
    # Files from before the field existed are all of Command R.
    kind = own.get("pre", "command-r")
    tokenizer.pre_tokenizer = _text_splitter(kind)
    if kind == "command-r":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token, special=role == _CONTROL, normalized=False)
            for token, role in zip(tokens, own.get("token_type", ()), strict=False)
            if role in (_CONTROL, _USER_DEFINED)
        ]
    )
    return tokenizer


def _text_splitter(kind: str) -> Any:
    kind = "tiny_aya" if kind in ("cohere2moe", "cohere2_moe") else kind
    if kind in ("command-r", "smollm"):
        steps = [pre_tokenizers.Digits(individual_digits=True)]
    elif kind == "tiny_aya":
        steps = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in (_THOUSANDS, _WORDS)]
    elif kind == "gpt-2":
        steps = []
    else:
        raise _unusable(f"splits text by a rule that we do not know ({kind!r})")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind != "tiny_aya")
    return pre_tokenizers.Sequence([*steps, to_bytes])


def _templates(fields: Mapping[str, Any]) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    # The names become file names.
    names = [name for name in fields.get(f"{key}s", ()) if name.isidentifier()]
    templates = {name: fields[f"{key}.{name}"] for name in names if f"{key}.{name}" in fields}
    if not templates:
        return fields.get(key)
    return templates | ({"default": fields[key]} if key in fields else {})


def _unusable(reason: str) -> CheckpointError:
    return CheckpointError(f"This GGUF file {reason}. Name a tokenizer with --tokenizer-path.")
