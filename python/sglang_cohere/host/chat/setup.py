"""Finds the chat templates that a server should use."""

import logging
from pathlib import Path
from typing import Any

from sglang.srt.function_call.utils import hoist_json_schema_defs, normalize_json_schema_types
from sglang.srt.runtime_context import get_serving

from sglang_cohere.chat.markers import Generation
from sglang_cohere.chat.turn import TurnMaker
from sglang_cohere.host.chat.submission import NO_SECOND_PASS, is_disaggregated
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.text_files import read_text

logger = logging.getLogger(__name__)


def remember_templates(manager: Any, spec: ModelSpec) -> str | None:
    """Keeps all templates, before SGLang picks one. Returns why our chat cannot serve, if so."""
    flags = get_serving()
    tokenizer = manager.tokenizer
    if tokenizer is None:
        return "the server has no tokenizer"
    if any(manager.config_value(f"{kind}_parser") for kind in ("reasoning", "tool_call")):
        return "a flag names a parser"
    stored = getattr(manager.processor, "chat_template", None) or tokenizer.chat_template
    if flags.chat_template:
        file = Path(flags.chat_template)
        stored = read_text(file).strip("\r\n") if file.suffix == ".jinja" else ""
        if Generation.of(stored) == Generation.OTHER:
            return "--chat-template names a template that is not Cohere's"
    elif flags.hf_chat_template_name and isinstance(stored, dict):
        stored = stored.get(flags.hf_chat_template_name)
    if not stored:
        return "the checkpoint has no chat template"
    image_tokens = None
    if manager.processor and (vision := spec.vision):
        token = tokenizer.convert_ids_to_tokens(vision.image_token_id)
        image_tokens = manager.processor.image_token, token
    context = manager.model_config.context_len
    variables = flags.default_chat_template_kwargs
    maker = TurnMaker(stored, tokenizer, context, image_tokens, variables, _mend_schema)
    manager.turn_maker = maker
    if maker.generation != Generation.OTHER:
        logger.info("sglang-cohere chats in the format %s.", maker.generation.name)
    if maker.generation == Generation.COMMAND_R and is_disaggregated():
        logger.warning("sglang-cohere: %s", NO_SECOND_PASS)
    return None


def _mend_schema(schema: dict[str, Any]) -> None:
    """Tools that are made from a database or from Python name types such as `varchar` and `int`."""
    normalize_json_schema_types(schema)
    hoist_json_schema_defs(schema)
