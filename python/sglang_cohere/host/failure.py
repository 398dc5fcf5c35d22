"""Stops a Cohere model's start when the plugin itself cannot load.

SGLang only logs a plugin's error, and then serves its own Cohere class. This module is the guard
against that, so it imports nothing that could fail for the same reason.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from sglang_cohere.host.architectures import is_ours

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def stop_cohere_models_on_error() -> Iterator[None]:
    """Other models still start, unless this SGLang gives no way to tell models apart."""
    try:
        yield
    except Exception as error:
        logger.exception("sglang-cohere could not load")
        try:
            from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

            register_resolution_hook("handle_other_validations")(functools.partial(_refuse, error))
        except Exception:
            # SGLang does not swallow SystemExit.
            raise SystemExit(
                f"sglang-cohere cannot work with this SGLang ({error!r}). Install a version that "
                "it supports, or uninstall it."
            ) from error


def _refuse(error: Exception, server_args: Any, previous: Callable[[Any], None]) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of

    if is_ours(model_config_of(server_args).hf_config):
        raise RuntimeError(
            f"sglang-cohere could not load ({error!r}), so SGLang's own Cohere class would serve. "
            "Install sglang-cohere again, in the environment that has SGLang."
        ) from error
    previous(server_args)
