"""Lets SGLang read a Cohere GGUF file as an ordinary checkpoint, and names a damaged file."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sglang_cohere.host.hooks import Hook, is_ours, require_attached
from sglang_cohere.weights.config_file import check_settings_files
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.gguf.files import is_cohere_gguf

logger = logging.getLogger(__name__)


def stand_in_for_gguf(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Points SGLang at a folder with the file's config and tokenizer.

    Why: transformers reads no Cohere config from a GGUF file, and SGLang reads no split one.
    Remove when: `get_config` and `GGUFModelLoader` do both.
    """
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    previous(server_args)
    flags = resolving_view(server_args)
    path = flags.model_path
    if not is_cohere_gguf(Path(path)):
        return
    require_attached()
    from sglang_cohere.weights.gguf.folder import ensure_folder

    own_tokenizer = flags.tokenizer_path in (None, path)
    folder = str(ensure_folder(Path(path), own_tokenizer and not flags.skip_tokenizer_init))
    logger.info("sglang-cohere keeps the config and tokenizer of %s in %s", path, folder)
    declare_resolution(
        server_args,
        __name__,
        model_path=folder,
        tokenizer_path=folder if own_tokenizer else flags.tokenizer_path,
        served_model_name=flags.served_model_name or path,
        load_format="auto" if flags.load_format == "gguf" else flags.load_format,
        quantization=None if flags.quantization == "gguf" else flags.quantization,
    )


def name_unreadable_settings(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Says why a settings file that an editor has saved cannot be read.

    Why: transformers says only that config.json is not valid, and SGLang goes on without the
    stop tokens of such a generation_config.json.
    Remove when: both read a byte order mark, and give the line of a syntax error.
    """
    check_settings_files(Path(server_args.model_path))
    previous(server_args)


def read_weights(stock: Callable[..., Any], loader: Any, source: Any, **options: Any) -> Any:
    """Reads the GGUF file that a folder stands for, or else watches SGLang read.

    Why: the folder holds no weights, and safetensors does not say which file is cut off.
    Remove when: `stand_in_for_gguf` goes, and SGLang names a file that it cannot open.
    """
    if source.model_config is None or not is_ours(source.model_config.hf_config):
        return stock(loader, source, **options)
    from sglang_cohere.weights.gguf.folder import read_tensors, stands_for_gguf

    if stands_for_gguf(folder := Path(source.model_or_path)):
        return read_tensors(folder)
    return _naming_damaged_file(stock(loader, source, **options), loader, source)


def _naming_damaged_file(tensors: Iterator[Any], loader: Any, source: Any) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    from sglang_cohere.host.launch.quantization import reader_of

    try:
        yield from tensors
    except SafetensorError:
        reader = reader_of(source.model_config.hf_config)
        for file in loader._prepare_weights(source.model_or_path, source.revision, False)[1]:
            try:
                safe_open(file, "pt")
            except SafetensorError as error:
                raise CheckpointError(
                    f"{file} of this {reader.name if reader else 'safetensors'} checkpoint is cut "
                    f"off or damaged ({error}). Download it again."
                ) from None
        raise


HOOKS = (
    Hook("step", "handle_model_source_paths", name_unreadable_settings),
    Hook("step", "handle_model_source_paths", stand_in_for_gguf),
    Hook(
        "around",
        "sglang.srt.model_loader.loader.DefaultModelLoader._get_weights_iterator",
        read_weights,
    ),
)
