"""The conversation in one of SGLang's chat requests, and in the fields that SGLang drops."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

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
from sglang_cohere.host.http.bodies import current_body

_TURN = "cohere_turn"


class _Plan(BaseModel):
    tool_plan: str | None = None
    reasoning: str | None = None


class _CohereFields(BaseModel):
    """These are read from the raw body, so that every route of SGLang's has them."""

    documents: list[Any] | None = None
    citation_options: CitationOptions | None = None
    safety_mode: SafetyMode | None = None
    thinking_budget: int | None = None
    thinking: Any = None
    messages: list[_Plan] | None = None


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
    own = _CohereFields.model_validate_json(current_body.get() or b"{}")
    thinking = own.thinking if isinstance(own.thinking, dict) else {}
    has_plans = own.messages and len(own.messages) == len(request.messages)
    plans = own.messages if own.messages and has_plans else [_Plan()] * len(request.messages)
    budgets = (own.thinking_budget, *map(thinking.get, ("token_budget", "budget_tokens")))
    # Only /v1/tokenize sets this.
    if request._format_add_generation_prompt is False:
        variables["add_generation_prompt"] = False
    switches = [variables.pop(name, None) for name in ("reasoning", "thinking", "enable_thinking")]
    if effort := request.reasoning_effort or variables.get("reasoning_effort"):
        switches.append(effort != "none")
    switches.append(thinking["type"] != "disabled" if "type" in thinking else None)
    documents = variables.pop("documents", None) or own.documents or []
    if not isinstance(documents, list):
        raise ValueError("documents must be a list.")
    options = own.citation_options
    choice = request.tool_choice
    kind = request.response_format.type if request.response_format else "text"
    schema = request.response_format.json_schema.schema_ if kind == "json_schema" else {}
    return Conversation(
        messages=list(map(_message, request.messages, plans)),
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
        safety_mode=own.safety_mode,
        has_own_grammar=bool(
            is_constrained or request.regex or request.ebnf or kind == "structural_tag"
        ),
        continues=request.continue_final_message and request.messages[-1].role == "assistant",
        separates_thinking=request.separate_reasoning,
        shows_controls=not request.skip_special_tokens,
        variables=variables,
    )


def _message(message: Any, plan: _Plan) -> Message:
    role: Any = {"developer": "system", "root": "system", "function": "tool"}.get(
        message.role, message.role
    )
    thinking = getattr(message, "reasoning_content", None) or plan.tool_plan or plan.reasoning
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
