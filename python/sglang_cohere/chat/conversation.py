"""What a request asks for, whichever API it came through."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sglang_cohere.chat.limits import MAX_DOCUMENTS, MAX_MESSAGES, MAX_TOOLS, check_nesting
from sglang_cohere.chat.reply.arguments import repaired


class Document(NamedTuple):
    id: str | None
    data: dict[str, Any]
    hidden: dict[str, Any] | None = None
    """Fields that a citation gives back, and that the model does not see."""


class Image(NamedTuple):
    url: str
    detail: str | None = None
    max_dynamic_patch: int | None = None


class PastCall(NamedTuple):
    id: str | None
    name: str
    arguments: dict[str, Any]


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str | Sequence[str | Image | Document] = ""
    thinking: str | None = None
    calls: Sequence[PastCall] = ()
    call_id: str | None = None

    @property
    def parts(self) -> Sequence[str | Image | Document]:
        return [self.content] if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    documents: Sequence[Document] = ()
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    named_tool: str | None = None
    parallel_calls: bool = True
    citations: str | None = None
    """A mode of the v2 API. Without one, citations are on where there are documents."""
    json_schema: dict[str, Any] | None = None
    """The schema of a JSON answer. An empty one asks for any object."""
    reasoning: bool | None = None
    thinking_budget: int | None = None
    safety_mode: str | None = None
    has_own_grammar: bool = False
    continues: bool = False
    separates_thinking: bool = True
    shows_controls: bool = False
    """Whether the reply keeps the control tokens that do not mark its parts."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The request's own variables for the template, which override ours."""

    def __post_init__(self) -> None:
        if not self.messages:
            raise ValueError("messages cannot be empty.")
        limits = {"messages": MAX_MESSAGES, "documents": MAX_DOCUMENTS, "tools": MAX_TOOLS}
        for name, limit in limits.items():
            if (count := len(getattr(self, name))) > limit:
                raise ValueError(f"The request has {count} {name}; the limit is {limit}.")
        if self.tool_choice == "required" and not self.tools:
            raise ValueError("tool_choice asks for a call, but the request has no tools.")
        if self.tool_choice == "required" and self.has_own_grammar:
            raise ValueError("A required call cannot also follow a regex or a grammar.")
        budget = self.thinking_budget
        if budget is not None and (type(budget) is not int or not 0 <= budget < 2**31):
            raise ValueError(f"The thinking budget is {budget!r}, not a number of tokens.")
        for value in (self.json_schema, dict(self.variables), *(t.parameters for t in self.tools)):
            check_nesting(value)

    @property
    def images(self) -> list[Image]:
        return [part for m in self.messages for part in m.parts if isinstance(part, Image)]

    @property
    def has_calls(self) -> bool:
        return any(message.calls for message in self.messages)

    def texts(self) -> list[str]:
        """All that a template may print."""
        parts = [part for message in self.messages for part in (*message.parts, message.thinking)]
        values = [part.data for part in (*parts, *self.documents) if isinstance(part, Document)]
        values += [call.arguments for message in self.messages for call in message.calls]
        return [
            *(part for part in parts if isinstance(part, str)),
            json.dumps([values, self.tools, dict(self.variables)], ensure_ascii=False),
        ]

    @property
    def cites(self) -> bool:
        if self.citations is None:
            return bool(self.documents)
        return self.citations not in ("OFF", "DISABLED")


def document_of(value: Any) -> Document:
    """Reads a string, a plain object, or `{id, data}`, whose data may be JSON text."""
    check_nesting(value)
    if isinstance(value, str):
        return Document(None, {"content": value})
    if not isinstance(value, dict):
        raise ValueError(f"A document is a string or an object, not {type(value).__name__}.")
    own_id = None if value.get("id") is None else str(value["id"])
    if "data" not in value or not value.keys() <= {"id", "data"}:
        return Document(own_id, value)
    data = value["data"]
    if isinstance(data, str) and isinstance(parsed := _parsed(data), dict):
        data = parsed
    return Document(own_id, data if isinstance(data, dict) else {"content": data})


def past_call(call_id: str | None, name: str | None, arguments: Any) -> PastCall:
    """Another server or model may have written the arguments, so any text is taken."""
    if not name:
        raise ValueError(f"The past call {call_id} needs a name.")
    if not isinstance(arguments, dict):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        if not isinstance(arguments := _parsed(text), dict):
            arguments = {} if text.strip() in ("", "null") else json.loads(repaired(text))
    check_nesting(arguments)
    return PastCall(call_id, name, arguments)


def tool_of(name: str, description: str | None, parameters: Any, strict: bool | None) -> Tool:
    if not isinstance(parameters, dict | None):
        raise ValueError(f"The parameters of tool {name} are not a JSON schema.")
    for key, kind, wanted in (("properties", dict, "an object"), ("required", list, "a list")):
        if not isinstance((parameters or {}).get(key) or kind(), kind):
            raise ValueError(f"In the parameters of tool {name}, `{key}` must be {wanted}.")
    return Tool(
        name, description or "", parameters or {"type": "object", "properties": {}}, bool(strict)
    )


def _parsed(text: str) -> Any:
    try:
        check_nesting(value := json.loads(text))
    except (RecursionError, ValueError):
        return None
    return value
