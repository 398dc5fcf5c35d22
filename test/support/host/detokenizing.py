"""Runs in a fresh process, since the plugin's hooks cannot be taken off again."""


def encoded_and_decoded(path, text):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.managers.detokenizer_manager import get_tokenizer

    tokenizer = get_tokenizer(path)
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))
