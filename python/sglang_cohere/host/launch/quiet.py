"""Leaves out of a start's log the lines that would mislead a user of Cohere's models."""

import functools
import logging
import warnings


def hide_gpu_warnings() -> None:
    """SGLang warns, on import, of GPU kernels that our CPU platform never calls."""
    for message in ("Only CUDA.* support (AWQ|GGUF)", "Triton is not supported on current"):
        warnings.filterwarnings("ignore", message)


@functools.cache
def hide_misleading_lines() -> None:
    # transformers takes any large tokenizer for Mistral's, if config.json has no version.
    _hide("transformers.tokenization_utils_tokenizers", "fix_mistral_regex")
    # SGLang cannot tell which plugin a late hook comes from.
    _hide("sglang.srt.plugins.hook_registry", "(from: unknown)")
    # This one line is most of the log. /server_info has it too.
    if not logging.getLogger().isEnabledFor(logging.DEBUG):
        _hide("sglang.srt.entrypoints.engine", "server_args=")


def hide_template_choice() -> None:
    """SGLang says which one template it has picked, but our chat picks one for each request."""
    _hide("sglang.srt.parser.template_manager", "Using first available", "Using default Hugging")


def _hide(logger: str, *phrases: str) -> None:
    logging.getLogger(logger).addFilter(
        lambda record: not any(phrase in record.getMessage() for phrase in phrases)
    )
