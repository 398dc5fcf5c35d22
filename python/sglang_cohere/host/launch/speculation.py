"""Fits SGLang's own speculative workers to our models, and keeps their window right."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang_cohere.host.architectures import is_ours
from sglang_cohere.host.launch.config import spec_of
from sglang_cohere.host.launch.windows import CPU_BACKEND, verifies_trees

logger = logging.getLogger(__name__)


def draft_chains(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Narrows NGRAM's drafts to chains, where the backend would be wrong on a tree.

    Why: triton shows a branch's tokens too few keys, and trtllm_mha and aiter ignore the tree.
    Remove when: those backends count a draft token's window from its position.
    """
    from sglang.srt.arg_groups.model_override_base import (
        attention_backends_of,
        model_config_of,
        resolving_view,
    )
    from sglang.srt.arg_groups.overrides import declare_resolution

    flags = resolving_view(server_args)
    backends = attention_backends_of(flags)
    config = model_config_of(server_args).hf_config
    is_ngram = (flags.speculative_algorithm or "").upper() == "NGRAM"
    is_wrong = is_ngram and CPU_BACKEND not in backends and not verifies_trees(backends)
    if is_wrong and is_ours(config) and spec_of(config).window:
        logger.warning(
            "sglang-cohere sets --speculative-ngram-max-bfs-breadth 1, because %s keeps the "
            "sliding window only for drafts that do not branch.",
            " and ".join(dict.fromkeys(backends)),
        )
        breadths = {f"speculative_ngram_{end}_bfs_breadth": 1 for end in ("min", "max")}
        declare_resolution(server_args, "sglang-cohere", **breadths)
    previous(server_args)


def read_speculators_draft(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Gives SGLang a copy, in its own layout, of a DFlash draft for one of our models.

    Why: the speculators library saved North's draft, and of its files SGLang reads only DSpark.
    Remove when: SGLang reads that library's DFlash files.
    """
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    flags = resolving_view(server_args)
    target = model_config_of(server_args).hf_config
    path = flags.speculative_draft_model_path
    if path and (flags.speculative_algorithm or "").upper() == "DFLASH" and is_ours(target):
        from huggingface_hub import snapshot_download
        from transformers import PretrainedConfig

        from sglang_cohere.weights.speculators import ensure_dflash_folder, is_speculators_dflash

        revision = flags.speculative_draft_model_revision
        if is_speculators_dflash(PretrainedConfig.get_config_dict(path, revision=revision)[0]):
            if not Path(path).is_dir():
                wanted = ["*.json", "*.safetensors"]
                path = snapshot_download(
                    path, revision=revision, cache_dir=flags.download_dir, allow_patterns=wanted
                )
            folder = ensure_dflash_folder(Path(path), len(spec_of(target).layers))
            logger.info("sglang-cohere keeps the draft in SGLang's layout in %s.", folder)
            declare_resolution(server_args, __name__, speculative_draft_model_path=str(folder))
    previous(server_args)


def check_speculation(flags: Any, backends: tuple[str, str]) -> None:
    """Raises ValueError where no setting of ours makes verification right."""
    if not flags.speculative_algorithm or CPU_BACKEND in backends:
        return
    if "torch_native" in backends:
        raise ValueError(
            "torch_native cannot verify drafts past the sliding window. "
            "Use --attention-backend fa3 or triton."
        )
    if (flags.speculative_eagle_topk or 1) > 1 and not verifies_trees(backends):
        raise ValueError(
            f"{' with '.join(dict.fromkeys(backends))} keeps the sliding window only for drafts "
            "that do not branch. Use --speculative-eagle-topk 1, or --attention-backend fa3."
        )
