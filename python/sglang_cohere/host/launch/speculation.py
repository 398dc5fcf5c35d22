"""Fits SGLang's own speculative workers to our models, and keeps their window right."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang_cohere.host.launch.devices import uses_our_kernels
from sglang_cohere.host.launch.plan import plan_for_flags
from sglang_cohere.host.launch.windows import verifies_trees
from sglang_cohere.spec import ModelSpec

logger = logging.getLogger(__name__)


def prepare_speculation(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Narrows NGRAM's drafts to chains where a tree would be wrong, and converts a DFlash draft.

    Why: triton shows a branch's tokens too few keys, and trtllm_mha and aiter ignore the tree. The
    speculators library saved North's draft, and of its files SGLang reads only DSpark.
    Remove when: those backends count a draft token's window from its position, and SGLang reads
    that library's DFlash files.
    """
    from sglang.srt.arg_groups.model_override_base import resolving_view

    flags = resolving_view(server_args)
    algorithm = (flags.speculative_algorithm or "").upper()
    plan = plan_for_flags(server_args)
    if plan and algorithm == "NGRAM" and plan.spec.window:
        _narrow_to_chains(server_args, flags)
    if plan and algorithm == "DFLASH" and flags.speculative_draft_model_path:
        _stand_in_for_dflash(server_args, flags, plan.spec)
    previous(server_args)


def _narrow_to_chains(server_args: Any, flags: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import attention_backends_of
    from sglang.srt.arg_groups.overrides import declare_resolution

    backends = attention_backends_of(flags)
    if not uses_our_kernels(backends) and not verifies_trees(backends):
        logger.warning(
            "sglang-cohere sets --speculative-ngram-max-bfs-breadth 1, because %s keeps the "
            "sliding window only for drafts that do not branch.",
            " and ".join(dict.fromkeys(backends)),
        )
        breadths = {f"speculative_ngram_{end}_bfs_breadth": 1 for end in ("min", "max")}
        declare_resolution(server_args, "sglang-cohere", **breadths)


def _stand_in_for_dflash(server_args: Any, flags: Any, spec: ModelSpec) -> None:
    from huggingface_hub import snapshot_download
    from sglang.srt.arg_groups.overrides import declare_resolution
    from transformers import PretrainedConfig

    from sglang_cohere.weights.speculators import ensure_dflash_folder, is_speculators_dflash

    path = flags.speculative_draft_model_path
    revision = flags.speculative_draft_model_revision
    if is_speculators_dflash(PretrainedConfig.get_config_dict(path, revision=revision)[0]):
        if not Path(path).is_dir():
            wanted = ["*.json", "*.safetensors"]
            path = snapshot_download(
                path, revision=revision, cache_dir=flags.download_dir, allow_patterns=wanted
            )
        folder = ensure_dflash_folder(Path(path), len(spec.layers))
        logger.info("sglang-cohere keeps the draft in SGLang's layout in %s.", folder)
        declare_resolution(server_args, __name__, speculative_draft_model_path=str(folder))


def check_speculation(flags: Any, backends: tuple[str, str]) -> None:
    """Raises ValueError where no setting of ours makes verification right."""
    if not flags.speculative_algorithm or uses_our_kernels(backends):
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
