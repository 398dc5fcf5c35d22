"""What a request asks for, whichever API it came through."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from sglang_cohere.chat.limits import MAX_DOCUMENTS, MAX_MESSAGES, MAX_TOOLS, check_nesting
from sglang_cohere.chat.reply.arguments import repaired

_SWITCHES = ("reasoning", "thinking", "enable_thinking")


class Document(NamedTuple):
    id: str | None
    data: dict[str, Any]
    hidden: dict[str, Any] | None = None
    """Fields that a citation gives back, and that the model does not see."""


class Image(NamedTuple):
    url: str
    detail: str | None = None
    max_dynamic_patch: int | None = None


class Unreadable(NamedTuple):
    """A part that the model cannot take, such as audio."""

    kind: str

    @property
    def note(self) -> str:
        return f"[One {self.kind} was left out here, because this model cannot read it.]"


Part = str | Image | Document | Unreadable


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
    content: str | Sequence[Part] = ""
    thinking: str | None = None
    calls: Sequence[PastCall] = ()
    call_id: str | None = None

    @property
    def parts(self) -> Sequence[Part]:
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
    allowed_tools: Sequence[str] | None = None
    """The names of those that may be called, if not all."""
    parallel_calls: bool = True
    citations: str | None = None
    """A mode of the v2 API. Without one, citations are on where there are documents."""
    json_schema: dict[str, Any] | None = None
    """The schema of a JSON answer. An empty one asks for any object."""
    reasoning: bool | None = None
    thinking_budget: int | None = None
    safety_mode: str | None = None
    has_own_grammar: bool = False
    documents_first: bool = False
    """Whether the documents come before the first question, so that all questions share them."""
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
        names = [tool.name for tool in self.tools]
        for name in self.allowed_tools or ():
            if name not in names:
                raise ValueError(f"tool_choice names {name!r:.100}, which is not among the tools.")
        if self.tool_choice == "required" and self.allowed_tools == []:
            raise ValueError("tool_choice asks for a call, but allows no tool.")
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


def with_open_end(conversation: Conversation) -> Conversation:
    """In Anthropic's and Ollama's APIs, the model continues a last message of its own."""
    *earlier, last = conversation.messages
    if last.role != "assistant" or last.calls:
        return conversation
    if last.text.strip():
        return replace(conversation, continues=True)
    return replace(conversation, messages=earlier)


def with_variables(conversation: Conversation, defaults: Mapping[str, Any]) -> Conversation:
    """Adds the server's variables for the template, and reads those that stand for a field."""
    own = conversation.variables
    variables = {**defaults, **own}
    if not variables.keys().isdisjoint({"chat_template", "conversations", "messages", "continues"}):
        raise ValueError("chat_template_kwargs cannot replace the template or the messages.")
    documents = variables.pop("documents", None) or []
    if not isinstance(documents, list):
        raise ValueError("documents must be a list.")
    switches = [*_switches(own), conversation.reasoning, *_switches(defaults)]
    return replace(
        conversation,
        documents=conversation.documents or list(map(document_of, documents)),
        reasoning=next((bool(switch) for switch in switches if switch is not None), None),
        variables={name: value for name, value in variables.items() if name not in _SWITCHES},
    )


def _switches(variables: Mapping[str, Any]) -> list[Any]:
    effort = variables.get("reasoning_effort")
    return [*map(variables.get, _SWITCHES), effort != "none" if effort else None]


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
