"""SGLang's chat request with Cohere's further fields, and the conversation that it holds."""

from collections.abc import Mapping
from typing import Any

from pydantic import model_validator
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest

from sglang_cohere.chat.apis.v2_request import CitationOptions, SafetyMode
from sglang_cohere.chat.conversation import (
    Conversation,
    Image,
    Message,
    document_of,
    past_call,
    tool_of,
)
from sglang_cohere.chat.turn import Turn

_TURN = "cohere_turn"


class CohereChatRequest(ChatCompletionRequest):
    documents: list[Any] | None = None
    citation_options: CitationOptions | None = None
    safety_mode: SafetyMode | None = None
    thinking_budget: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_plans_as_reasoning(cls, body: Any) -> Any:
        messages = body.get("messages") if isinstance(body, dict) else None
        for message in messages if isinstance(messages, list) else ():
            if isinstance(message, dict) and not message.get("reasoning_content"):
                message["reasoning_content"] = message.get("tool_plan") or message.get("reasoning")
        return body


def remember_turn(request: Any, turn: Turn) -> None:
    request.__pydantic_private__[_TURN] = turn


def turn_of(request: Any) -> Turn | None:
    """The turn that was prepared for a request. None if it brings its own token ids."""
    return request.__pydantic_private__.get(_TURN)


def conversation_of(
    request: Any, tools: list[Any], defaults: Mapping[str, Any], is_constrained: bool
) -> Conversation:
    """`defaults` are the server's variables for the template."""
    variables = {**defaults, **(request.chat_template_kwargs or {})}
    if not variables.keys().isdisjoint({"chat_template", "conversations", "messages", "continues"}):
        raise ValueError("chat_template_kwargs cannot replace the template or the messages.")
    thinking = request.thinking if isinstance(request.thinking, dict) else {}
    budgets = (
        getattr(request, "thinking_budget", None),
        *map(thinking.get, ("token_budget", "budget_tokens")),
    )
    switches = [variables.pop(name, None) for name in ("reasoning", "thinking", "enable_thinking")]
    if effort := request.reasoning_effort or variables.get("reasoning_effort"):
        switches.append(effort != "none")
    switches.append(thinking["type"] != "disabled" if "type" in thinking else None)
    documents = variables.pop("documents", None) or getattr(request, "documents", None) or []
    if not isinstance(documents, list):
        raise ValueError("documents must be a list.")
    options = getattr(request, "citation_options", None)
    choice = request.tool_choice
    kind = request.response_format.type if request.response_format else "text"
    schema = request.response_format.json_schema.schema_ if kind == "json_schema" else {}
    return Conversation(
        messages=list(map(_message, request.messages)),
        documents=list(map(document_of, documents)),
        tools=[
            tool_of(f.name, f.description, f.parameters, f.strict)
            for f in (t.function for t in tools)
        ],
        tool_choice=choice if isinstance(choice, str) else "required",  # type: ignore[arg-type]
        named_tool=None if isinstance(choice, str) else choice.function.name,
        parallel_calls=request.parallel_tool_calls,
        citations=options.mode if options else None,
        json_schema=schema if kind.startswith("json") else None,
        reasoning=next((bool(switch) for switch in switches if switch is not None), None),
        thinking_budget=next((budget for budget in budgets if budget is not None), None),
        safety_mode=getattr(request, "safety_mode", None),
        has_own_grammar=bool(
            is_constrained or request.regex or request.ebnf or kind == "structural_tag"
        ),
        continues=request.continue_final_message and request.messages[-1].role == "assistant",
        separates_thinking=request.separate_reasoning,
        variables=variables,
    )


def _message(message: Any) -> Message:
    role: Any = {"developer": "system", "root": "system", "function": "tool"}.get(
        message.role, message.role
    )
    thinking = getattr(message, "reasoning_content", None)
    content = message.content or ""
    if role not in ("system", "user", "assistant", "tool"):
        raise ValueError(f"Cohere's chat format has no {role} role.")
    if not isinstance(content, str):
        thoughts = [part for part in content if part.type in ("thinking", "reasoning")]
        thinking = thinking or "".join(part.thinking or part.text or "" for part in thoughts)
        content = [
            _part(part, role) for part in content if part.type not in ("thinking", "reasoning")
        ]
    calls = [
        past_call(call.id, call.function.name, call.function.arguments)
        for call in getattr(message, "tool_calls", None) or ()
    ]
    calls = calls if role == "assistant" else []
    return Message(role, content, thinking, calls, getattr(message, "tool_call_id", None))


def _part(part: Any, role: str) -> str | Image:
    if part.type == "image_url" and role != "tool":
        return Image(part.image_url.url, part.image_url.detail, part.image_url.max_dynamic_patch)
    if not isinstance(getattr(part, "text", None), str):
        raise ValueError(f"Cohere's chat format has no {part.type} parts in a {role} message.")
    return part.text
