"""The messages and variables that a template is given for a fitted conversation."""

import json
import re
import secrets
from typing import Any

from sglang_cohere.chat.conversation import Conversation, Image, Message, PastCall, Tool
from sglang_cohere.chat.markers import CHATBOT, END_THINKING, START_THINKING, SYSTEM, USER
from sglang_cohere.chat.prompt.fitting import result_text
from sglang_cohere.chat.prompt.tools import described_tool
from sglang_cohere.chat.prompt.traits import ResultForm, Traits, with_parts
from sglang_cohere.chat.reply.sources import call_numbers, calls_answered, results_of

# A system message that the template would drop goes in as a user's, and begins with this.
_SYSTEM_MARK = f"8{secrets.randbelow(10**20):020}1"
# The start of a reply that has no thinking. The template's own turn for documents is no reply.
_BARE_REPLY = re.compile(
    rf"{re.escape(CHATBOT)}(?!{re.escape(START_THINKING)}"
    r'|[^{]{0,40}\{"tool_call_id": "0", "tool_name": "direct-injected-document")'
)


def messages_for(conversation: Conversation, traits: Traits) -> list[dict[str, Any]]:
    answered = calls_answered(conversation)
    numbers = call_numbers(conversation)
    next_numbers = iter(numbers)
    messages = []
    for place, message in enumerate(conversation.messages):
        entry: dict[str, Any] = {"role": message.role}
        keeps_system = traits.keeps_later_system if place else traits.keeps_first_system
        if message.role == "tool":
            entry["content"] = _result(message, traits.result_form)
            entry["tool_call_id"] = str(numbers[answered[place]])
        elif message.role == "system" and not keeps_system:
            entry = {"role": "user", "content": _SYSTEM_MARK + message.text}
        elif message.calls:
            entry["content"] = traits.empty_answer
            # Templates drop what is said beside a call, so it joins the plan.
            if plan := "\n".join(filter(None, (message.thinking, message.text))):
                entry[traits.plan_key or "tool_plan"] = plan
            entry["tool_calls"] = [_call(call, next(next_numbers)) for call in message.calls]
        else:
            entry["content"] = _content(message, traits)
            if message.thinking and traits.thinking_key:
                entry[traits.thinking_key] = message.thinking
        messages.append(entry if traits.takes_strings else with_parts(entry))
    if answered and conversation.documents and traits.misnumbers_results:
        # The template counts every message's calls, and prints only an assistant's.
        next(entry for entry in messages if entry["role"] == "user")["tool_calls"] = [{"id": "0"}]
    return messages


def with_system_turns(rendered: str) -> str:
    """Gives the marked messages their role back. In another format they stay the user's."""
    return rendered.replace(USER + _SYSTEM_MARK, SYSTEM).replace(_SYSTEM_MARK, "")


def with_empty_thinking(rendered: str) -> str:
    """Begins past replies as their own prompts did, so that they are found in the cache."""
    return _BARE_REPLY.sub(CHATBOT + START_THINKING + END_THINKING, rendered)


def variables_for(conversation: Conversation, traits: Traits) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if conversation.tools:
        variables["tools"] = [_tool(tool, traits) for tool in conversation.tools]
    if conversation.documents:
        # Templates unwrap an object that has a `data` key.
        datas = (document.data for document in conversation.documents)
        wraps = "doc.data" in traits.template.text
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
    if (reasoning := reasoning_switch(conversation)) is not None:
        variables["reasoning"] = reasoning
    if conversation.safety_mode:
        variables["safety_mode"] = {"OFF": "NONE"}.get(
            conversation.safety_mode, conversation.safety_mode
        )
    return variables | dict(conversation.variables)


def reasoning_switch(conversation: Conversation) -> bool | None:
    """None leaves it to the template. A user's own grammar leaves no room to think."""
    return False if conversation.has_own_grammar else conversation.reasoning


def _content(message: Message, traits: Traits) -> Any:
    has_images = any(isinstance(part, Image) for part in message.parts)
    if message.role == "assistant" and not message.text and not has_images:
        return traits.empty_answer
    if isinstance(message.content, str) or not message.content or not traits.takes_parts:
        return message.text
    return [
        {"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part}
        for part in message.parts
    ]


def _result(message: Message, form: ResultForm) -> Any:
    values = [result.data for result in results_of(message)]
    if form is ResultForm.LIST:
        return values
    if isinstance(message.content, str) or form is ResultForm.TEXT:
        return result_text(message)
    if form is ResultForm.PARTS:
        return [{"type": "document", "document": {"data": value}} for value in values]
    return values[0] if len(values) == 1 else values


def _call(call: PastCall, number: int) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": str(number), "type": "function", "function": function}


def _tool(tool: Tool, traits: Traits) -> dict[str, Any]:
    if traits.leaves_quotes_bare:
        name, description = (json.dumps(text, ensure_ascii=False)[1:-1] for text in tool[:2])
        tool = tool._replace(name=name, description=description)
    return described_tool(tool, traits.template, traits.generation)
