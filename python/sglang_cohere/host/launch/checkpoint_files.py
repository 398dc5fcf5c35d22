"""Lets SGLang take a Cohere GGUF file for an ordinary checkpoint, and checks its settings files."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang_cohere.host.attaching import require_attached
from sglang_cohere.host.launch.endings import explain_mistakes
from sglang_cohere.weights.config_file import check_settings_files
from sglang_cohere.weights.gguf.files import is_cohere_gguf
from sglang_cohere.weights.gguf.hub import fetch_split_file
from sglang_cohere.weights.text_files import read_object

logger = logging.getLogger(__name__)


def prepare_files(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Names a settings file that cannot be read, and stands a folder in for a GGUF file.

    Why: transformers does not say what is wrong with a config.json, and SGLang goes on without the
    stop tokens of a generation_config.json that it cannot read. Neither reads a Cohere config from
    a GGUF file, or a split file. A wrong name ends in a long traceback.
    Remove when: they do all of these.
    """
    explain_mistakes(server_args)
    check_settings_files(Path(server_args.model_path))
    _fetch_split_files(server_args)
    previous(server_args)
    _stand_in_for_gguf(server_args)
    _stand_in_for_draft(server_args)


def _fetch_split_files(server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    flags = resolving_view(server_args)
    references = {
        flags.model_path: flags.revision,
        flags.speculative_draft_model_path: flags.speculative_draft_model_revision,
    }
    for reference, revision in references.items():
        if reference and (file := fetch_split_file(reference, revision)):
            names = ("model_path", "tokenizer_path", "speculative_draft_model_path")
            paths = {name: str(file) for name in names if getattr(flags, name) == reference}
            declare_resolution(server_args, __name__, **paths)


def _stand_in_for_gguf(server_args: Any) -> None:
    """Points SGLang at a folder with the file's config and tokenizer."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    flags = resolving_view(server_args)
    path = flags.model_path
    if not is_cohere_gguf(Path(path)):
        return
    require_attached()
    from sglang_cohere.weights.gguf.folder import ensure_folder

    own_tokenizer = flags.tokenizer_path in (None, path)
    folder = str(ensure_folder(Path(path), own_tokenizer and not flags.skip_tokenizer_init))
    logger.info("sglang-cohere keeps the config and tokenizer of %s in %s", path, folder)
    has_tower = any(Path(path).parent.glob("*mmproj*.gguf"))
    if has_tower or read_object(Path(folder) / "config.json").get("was_vision_model"):
        logger.warning(
            "Images are off: sglang-cohere does not read a GGUF model's mmproj file. For images, "
            "serve the model's own checkpoint. On a CPU, --quantization int4 makes it small."
        )
    declare_resolution(
        server_args,
        __name__,
        model_path=folder,
        tokenizer_path=folder if own_tokenizer else flags.tokenizer_path,
        served_model_name=flags.served_model_name or path,
        load_format="auto" if flags.load_format == "gguf" else flags.load_format,
        quantization=None if flags.quantization == "gguf" else flags.quantization,
    )


def _stand_in_for_draft(server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    path = resolving_view(server_args).speculative_draft_model_path
    if path and is_cohere_gguf(Path(path)):
        from sglang_cohere.weights.gguf.folder import ensure_folder

        folder = str(ensure_folder(Path(path), False))
        declare_resolution(server_args, __name__, speculative_draft_model_path=folder)
