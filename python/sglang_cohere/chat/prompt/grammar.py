"""Constrains a reply inside the trained format, as one of XGrammar's structural tags."""

import json
from typing import Any

from sglang_cohere.chat.conversation import Conversation, Tool
from sglang_cohere.chat.markers import (
    END_ACTION,
    END_RESPONSE,
    END_TEXT,
    END_THINKING,
    START_ACTION,
    START_RESPONSE,
    START_TEXT,
    START_THINKING,
    Generation,
)
from sglang_cohere.chat.prompt.schemas import format_for

Format = dict[str, Any]

_ANSWER_MARKERS = {
    Generation.COMMAND_3: (START_RESPONSE, END_RESPONSE),
    Generation.COMMAND_4: (START_TEXT, END_TEXT),
}
_ANY_OBJECT = {"type": "object"}


def grammar_for(
    conversation: Conversation, generation: Generation, opened_by: str | None, may_think: bool
) -> Format | None:
    """None where nothing is constrained. `opened_by` is the marker that the prompt left open."""
    tools = conversation.tools
    allowed = conversation.allowed_tools
    choice = "none" if allowed == [] else conversation.tool_choice
    schema = conversation.json_schema
    thinks = opened_by == START_THINKING or (may_think and opened_by is None)
    limits_calls = (
        choice != "auto"
        or allowed
        or not conversation.parallel_calls
        or any(t.strict for t in tools)
    )
    has_budget = thinks and conversation.thinking_budget is not None
    if conversation.has_own_grammar or not (
        (tools and limits_calls) or schema is not None or has_budget
    ):
        return None
    ways = []
    if tools and choice != "none":
        ways.append(_action(conversation, generation))
    if choice != "required":
        ways.append(_answer(schema, generation, opened_by))
    body = {"type": "or", "elements": ways}
    if thinks:
        free = {
            "type": "any_text",
            "excludes": [END_THINKING],
            "max_tokens": conversation.thinking_budget,
        }
        thinking = _sequence(free, END_THINKING)
        body = _sequence(thinking if opened_by else _optional(START_THINKING, thinking), body)
    return {"type": "structural_tag", "format": body}


def _answer(schema: dict[str, Any] | None, generation: Generation, opened_by: str | None) -> Format:
    if schema is None:
        action = "Action:" if generation == Generation.COMMAND_R else START_ACTION
        return {"type": "any_text", "excludes": [action, START_THINKING]}
    value = format_for(schema or _ANY_OBJECT)
    if generation not in _ANSWER_MARKERS:
        return value
    start, end = _ANSWER_MARKERS[generation]
    # In JSON mode the prompt asks for no markers, but a model may write them out of habit.
    return _sequence(*([] if opened_by == start else [_optional(start)]), value, _optional(end))


def _action(conversation: Conversation, generation: Generation) -> Format:
    is_old = generation == Generation.COMMAND_R
    is_forced = conversation.tool_choice == "required"
    allowed = conversation.allowed_tools
    tools = [tool for tool in conversation.tools if allowed is None or tool.name in allowed]
    if is_old and not is_forced:
        tools.append(Tool("directly-answer", "", _ANY_OBJECT))
    calls = [
        _call(t.name, t.parameters if t.strict or is_forced else _ANY_OBJECT, is_old) for t in tools
    ]
    call = {"type": "or", "elements": calls}
    more = (
        [{"type": "star", "content": _sequence(",", call)}] if conversation.parallel_calls else []
    )
    start, end = ("Action: ```json\n", "\n```") if is_old else (START_ACTION, END_ACTION)
    return _sequence(f"{start}[", call, *more, f"\n]{end}")


def _call(name: str, schema: dict[str, Any], is_old: bool) -> Format:
    named = f'"tool_name": {json.dumps(name, ensure_ascii=False)},'
    arguments = format_for({**_ANY_OBJECT, **schema})
    if is_old:
        return _sequence(f'\n    {{\n        {named}\n        "parameters": ', arguments, "\n    }")
    number = {"type": "regex", "pattern": "[0-9]{1,4}"}
    return _sequence(
        '\n    {"tool_call_id": "', number, f'", {named} "parameters": ', arguments, "}"
    )


def _sequence(*parts: str | Format) -> Format:
    elements = [{"type": "const_string", "value": p} if isinstance(p, str) else p for p in parts]
    return {"type": "sequence", "elements": elements}


def _optional(*parts: str | Format) -> Format:
    return {"type": "optional", "content": _sequence(*parts)}
