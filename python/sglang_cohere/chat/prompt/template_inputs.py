"""A conversation as each generation's template wants it."""

import dataclasses
import json
from typing import Any

from sglang_cohere.chat.conversation import Conversation, Document, Image, Message, Tool
from sglang_cohere.chat.markers import Generation
from sglang_cohere.chat.prompt.templates import Template
from sglang_cohere.chat.reply.sources import calls_answered, results_of

_OLD_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}


def messages_for(
    conversation: Conversation, template: Template, generation: Generation
) -> list[dict[str, Any]]:
    answered = calls_answered(conversation)
    messages = list[dict[str, Any]]()
    calls = 0
    first_number = int(bool(conversation.documents))
    for place, message in enumerate(conversation.messages):
        entry: dict[str, Any] = {"role": message.role, "content": _content(message, template)}
        if message.role == "tool":
            entry["tool_call_id"] = str(first_number + answered[place])
        elif message.calls:
            # Templates drop what is said beside a call, so it joins the plan.
            plan = "\n".join(filter(None, (message.thinking, message.text)))
            entry |= {
                "tool_plan": plan,
                "content": plan if generation == Generation.COMMAND_R else "",
            }
            entry["tool_calls"] = [
                {
                    "id": str(n),
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments},
                }
                for n, c in enumerate(message.calls, first_number + calls)
            ]
            calls += len(message.calls)
        elif message.thinking:
            entry["thinking"] = message.thinking
        messages.append(entry)
    first_user = next((entry for entry in messages if entry["role"] == "user"), None)
    if first_user and answered and conversation.documents and template.misnumbers_results:
        # The template counts every message's calls, and prints only an assistant's.
        first_user["tool_calls"] = [{"id": "0"}]
    return messages


def variables_for(
    conversation: Conversation, template: Template, generation: Generation
) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if conversation.tools:
        variables["tools"] = [_tool(tool, template, generation) for tool in conversation.tools]
    if conversation.documents:
        # Templates unwrap an object that has a `data` key.
        datas = (document.data for document in conversation.documents)
        wraps = "doc.data" in template.text
        variables["documents"] = [{"data": d} if wraps and "data" in d else d for d in datas]
    if conversation.cites:
        variables |= {"enable_citations": True, "grounding": "enabled"}
        variables["citation_mode"] = "accurate" if conversation.citations == "ACCURATE" else "fast"
    if conversation.json_schema is not None:
        variables["response_format"] = {"type": "json_object"}
        if conversation.json_schema:
            variables["response_format"]["schema"] = json.dumps(
                conversation.json_schema, ensure_ascii=False
            )
    if conversation.reasoning is not None or conversation.has_own_grammar:
        # A user's own grammar leaves no room to think.
        variables["reasoning"] = bool(conversation.reasoning) and not conversation.has_own_grammar
    if conversation.safety_mode:
        variables["safety_mode"] = {"OFF": "NONE"}.get(
            conversation.safety_mode, conversation.safety_mode
        )
    return variables | dict(conversation.variables)


def without_tools(conversation: Conversation) -> Conversation:
    """Command R answers from a prompt of its own, in which tool results are documents."""
    results = [r for m in conversation.messages if m.role == "tool" for r in results_of(m)]
    return dataclasses.replace(
        conversation,
        messages=[m for m in conversation.messages if m.role != "tool" and not m.calls],
        documents=[*conversation.documents, *results],
        tools=(),
        tool_choice="auto",
    )


def _content(message: Message, template: Template) -> Any:
    if isinstance(message.content, str):
        return message.content
    has_documents = any(isinstance(part, Document) for part in message.parts)
    if message.role == "tool" and template.numbers_results:
        return [{"type": "document", "document": {"data": r.data}} for r in results_of(message)]
    if has_documents:
        return json.dumps([result.data for result in results_of(message)], ensure_ascii=False)
    if not template.takes_parts or message.role == "tool":
        return message.text
    return [
        {"type": "image"} if isinstance(p, Image) else {"type": "text", "text": p}
        for p in message.parts
    ]


def _tool(tool: Tool, template: Template, generation: Generation) -> dict[str, Any]:
    name = tool.name
    description = tool.description
    parameters = tool.parameters
    if template.leaves_quotes_bare:
        name, description = (json.dumps(t, ensure_ascii=False)[1:-1] for t in (name, description))
    if generation == Generation.COMMAND_R:
        # Its template prints a Python function, and fails on a parameter with no description.
        stated = parameters.get("properties") or {}
        properties = {
            k: {"description": "", **(v if isinstance(v, dict) else {})} for k, v in stated.items()
        }
        required = parameters.get("required") or []
        parameters = {**parameters, "required": required, "properties": properties}
        if template.takes_old_tools:
            definitions = {
                key: {
                    **own,
                    "type": _OLD_TYPES.get(str(own.get("type")), "Any"),
                    "required": key in required,
                }
                for key, own in properties.items()
            }
            return {"name": name, "description": description, "parameter_definitions": definitions}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }
