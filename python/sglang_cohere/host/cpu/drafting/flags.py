"""The launch flags of speculative decoding on our CPU platform."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sglang_cohere.host.cpu.drafting.default import default_algorithm
from sglang_cohere.host.launch.devices import CPU_BACKEND
from sglang_cohere.host.launch.plan import plan_for_flags, plan_of
from sglang_cohere.host.launch.quantization import METHODS
from sglang_cohere.sizing.pool_plan import CHAIN_TOKENS

logger = logging.getLogger(__name__)

_WITH_A_MODEL = ("STANDALONE", "EAGLE")
# Each flag that only SGLang's own workers read, with the value that changes nothing.
_UNREAD_FLAGS = {
    "enable_multi_layer_eagle": False,
    "speculative_accept_threshold_acc": 1,
    "speculative_accept_threshold_single": 1,
    "speculative_adaptive_config": None,
    "speculative_draft_attention_backend": CPU_BACKEND,
    "speculative_draft_kv_cache_dtype": "auto",
    "speculative_draft_sink_size": None,
    "speculative_eagle_topk": 1,
    "speculative_token_map": None,
    "speculative_use_block_verification": False,
    "speculative_use_rejection_sampling": False,
}


def prepare_drafts(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Puts our algorithm in the place of the flag's or the default, and checks the other flags.

    Why: SGLang's own algorithms need a GPU's kernels, and a plugin cannot take their names.
    Remove when: a platform's worker can say that it keeps the draft's state itself.
    """
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    flags = resolving_view(server_args)
    declare = functools.partial(declare_resolution, server_args, __name__)
    algorithm = flags.speculative_algorithm or default_algorithm(server_args, flags)
    algorithm = algorithm.upper().removeprefix("CPU_")
    if algorithm == "NONE":
        declare(speculative_algorithm=None)
        previous(server_args)
        return
    if algorithm == "NGRAM":
        declare(speculative_draft_model_path=None, speculative_num_steps=None)
    elif algorithm in _WITH_A_MODEL:
        is_inherited = not flags._speculative_draft_quantization_explicitly_set
        if is_inherited and flags.quantization not in METHODS:
            # SGLang would take the draft for a checkpoint of the model's format.
            declare(speculative_draft_model_quantization=None)
        _check_draft(server_args, flags, algorithm)
    else:
        raise ValueError("On a CPU, --speculative-algorithm is NGRAM, STANDALONE, EAGLE or NONE.")
    _check_worker(server_args, flags)
    if flags.enable_mixed_chunk:
        logger.warning("sglang-cohere switches --enable-mixed-chunk off, which drafts rule out.")
    lengths = _lengths(flags)
    # SGLang would say that only its own algorithms take these two.
    declare(speculative_adaptive=False, speculative_draft_window_size=None)
    declare(speculative_algorithm=f"CPU_{algorithm}", enable_mixed_chunk=False)
    previous(server_args)
    declare(speculative_eagle_topk=1, **lengths)


def allow_lora(_server_args: Any) -> None:
    """Checks nothing, since our worker and our LoRA backend work together.

    Why: SGLang refuses LoRA beside any algorithm that a plugin has registered.
    Remove when: `check_lora_speculative_compatibility` asks the algorithm.
    """


def allow_sampling_mask(_req: Any, _algorithm: Any) -> None:
    """Checks nothing, since a request that asks for its sampling mask gets no drafts.

    Why: SGLang refuses such a request beside any algorithm but DFLASH.
    Remove when: `validate_spec_sampling_mask_request` asks the algorithm.
    """


def draft_config(server_args: Any, flags: Any) -> Any:
    from sglang.srt.configs.model_config import ModelConfig

    return ModelConfig.from_server_args(
        server_args,
        model_path=flags.speculative_draft_model_path,
        model_revision=flags.speculative_draft_model_revision or "main",
        is_draft_model=True,
    )


def _lengths(flags: Any) -> dict[str, Any]:
    steps = flags.speculative_num_steps
    tokens = flags.speculative_num_draft_tokens or max(CHAIN_TOKENS, (steps or 0) + 1)
    if tokens < 2 or (steps is not None and not 0 < steps < tokens):
        raise ValueError(
            f"--speculative-num-draft-tokens is {tokens} and --speculative-num-steps {steps}. The "
            "first must be at least 2, and the second from 1 to one less than the first."
        )
    return {
        "speculative_draft_window_size": flags.speculative_draft_window_size,
        "speculative_num_draft_tokens": tokens,
        "speculative_num_steps": steps or tokens - 1,
    }


def _check_draft(server_args: Any, flags: Any, algorithm: str) -> None:
    if not (path := flags.speculative_draft_model_path):
        raise ValueError(f"{algorithm} needs a --speculative-draft-model-path.")
    for name, neutral in _UNREAD_FLAGS.items():
        if getattr(flags, name) not in (None, neutral):
            raise ValueError(
                f"On a CPU a draft is one chain that is checked exactly, so "
                f"--{name.replace('_', '-')} does not apply. Drop it."
            )
    own = plan_for_flags(server_args)
    drafts = plan_of(draft_config(server_args, flags))
    if not own or not drafts:
        raise ValueError(
            f"On a CPU, {algorithm} needs one of Cohere's models and a draft of Cohere's "
            "architecture. NGRAM works with any model."
        )
    target = own.spec
    draft = drafts.spec
    if draft.is_eagle_head != (algorithm == "EAGLE"):
        kind = "an EAGLE head" if draft.is_eagle_head else "a whole model"
        fitting = "EAGLE" if draft.is_eagle_head else "STANDALONE"
        raise ValueError(f"{path} is {kind}. Use --speculative-algorithm {fitting}.")
    for size in ("vocab_size", "hidden_size") if draft.is_eagle_head else ("vocab_size",):
        if getattr(draft, size) != getattr(target, size):
            raise ValueError(
                f"{path} has a {size} of {getattr(draft, size)}, and the model one of "
                f"{getattr(target, size)}. Take a draft that was made for this model."
            )


def _check_worker(server_args: Any, flags: Any) -> None:
    """These hold for any model family."""
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of
    from sglang.srt.configs.hybrid_arch import mambaish_config

    if others := set(attention_backends_of(flags)) - {CPU_BACKEND}:
        raise ValueError(f"On a CPU, {min(others)} cannot verify drafts. Drop --attention-backend.")
    if mambaish_config(model_config_of(server_args)):
        raise ValueError("On a CPU, a model with recurrent layers cannot take back a wrong draft.")
    if flags.speculative_ngram_external_corpus_path:
        raise ValueError(
            "On a CPU, drafts come from the request itself. Put the text in the prompt, and drop "
            "--speculative-ngram-external-corpus-path."
        )
    if (flags.page_size or 1) > 1:
        raise ValueError("On a CPU, NGRAM and draft models need --page-size 1.")
    if flags.enable_watermark:
        raise ValueError("On a CPU, use only one of --enable-watermark and NGRAM or a draft model.")
