"""Where a launch keeps its prompts on disk, and the flags that this needs."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang_cohere.host.architectures import OUR_IMPLEMENTATIONS
from sglang_cohere.host.launch.devices import on_our_cpu, uses_our_kernels
from sglang_cohere.host.launch.obstacles import first_obstacle
from sglang_cohere.host.launch.plan import LaunchPlan, plan_for_flags
from sglang_cohere.settings import PROMPT_CACHE, PROMPT_CACHE_GB
from sglang_cohere.weights import cache

# SGLang writes a file for each page.
_GPU_PAGE_TOKENS = 64


def prompt_folder(value: str | None = None) -> Path | None:
    """This user's part of the folder that the variable names. None if the cache is off."""
    value = value or PROMPT_CACHE.text()
    if value in ("", "0"):
        return None
    root = cache.cache_folder() if value == "1" else Path(value).expanduser()
    return root.absolute() / f"prompts-{os.geteuid()}"


def prepare_prompt_cache(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Refuses flags that rule the cache out. On a GPU, it switches on SGLang's file storage.

    Why: that storage takes several flags and variables, is open to other users, and tells models
    apart only by their names.
    Remove when: one flag gives a private cache whose keys cover the weights.
    """
    from sglang.srt.arg_groups.model_override_base import resolving_view

    if (folder := prompt_folder()) and (plan := plan_for_flags(server_args)):
        PROMPT_CACHE_GB.bytes()
        if obstacle := _obstacle(resolving_view(server_args)):
            raise ValueError(
                f"The prompt cache on disk does not work with {obstacle}. Drop that, or set "
                f"{PROMPT_CACHE.name}=0."
            )
        _close_to_others(folder)
        if not on_our_cpu():
            _use_sglangs_storage(server_args, plan, folder)
    previous(server_args)


def _obstacle(flags: Any) -> str | None:
    from sglang.srt.arg_groups.model_override_base import attention_backends_of

    on_cpu = on_our_cpu()
    others = {
        "--model-impl": flags.model_impl not in OUR_IMPLEMENTATIONS,
        "--attention-backend": on_cpu and not uses_our_kernels(attention_backends_of(flags)),
        "--page-size": on_cpu and (flags.page_size or 1) > 1,
        "--pp-size": on_cpu and flags.pp_size > 1,
        "a draft model": on_cpu and flags.speculative_draft_model_path,
        # There, an adapter is known only by its name and its path.
        "LoRA on a GPU": not on_cpu and (flags.enable_lora or flags.lora_paths),
    }
    switches = ("disable_radix_cache", "hicache_storage_backend", "radix_cache_backend")
    return first_obstacle(flags, switches, others)


def _close_to_others(folder: Path) -> None:
    # A folder that cannot be made costs only time, and the first write reports it.
    with contextlib.suppress(OSError):
        cache.make_private_folder(folder)
        if folder.lstat().st_uid != os.geteuid():
            raise ValueError(f"{folder} is another user's. Name another in {PROMPT_CACHE.name}.")
        folder.chmod(0o700)


def _use_sglangs_storage(server_args: Any, plan: LaunchPlan, folder: Path) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    flags, config = resolving_view(server_args), model_config_of(server_args)
    source = Path(config.model_path)
    stamps = [cache.stamp_of(file) for file in sorted(source.glob("*")) if file.is_file()]
    # A model on the Hub is known by its commit.
    weights = [str(source), stamps, getattr(config.hf_config, "_commit_hash", None)]
    numbers = [config.dtype, config.quantization, flags.kv_cache_dtype, flags.load_format]
    name = cache.key_of(weights, repr([plan.spec, numbers, flags.quantization_param_path]))
    # The schedulers inherit the launcher's environment.
    os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(folder / name)
    os.environ["SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE"] = str(PROMPT_CACHE_GB.bytes())
    declare_resolution(
        server_args,
        __name__,
        enable_hierarchical_cache=True,
        hicache_storage_backend="file",
        page_size=max(flags.page_size or 1, _GPU_PAGE_TOKENS),
    )
