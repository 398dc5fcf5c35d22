"""The messages and tools of a chat completion's request."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from sglang_cohere.chat.apis.bodies import Body, ByType, Other
from sglang_cohere.chat.apis.common import Count
from sglang_cohere.chat.apis.openai.shared import Part, Refusal, custom_tool, file_part
from sglang_cohere.chat.conversation import (
    Image,
    Message,
    PastCall,
    Tool,
    Unreadable,
    past_call,
    tool_of,
)

_ROLES: dict[str, Any] = {"developer": "system", "root": "system", "function": "tool"}


class Function(Body):
    name: str
    description: str | None = None
    parameters: Any = None
    strict: bool = False

    def tool(self) -> Tool:
        return tool_of(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function

    def tool(self) -> Tool:
        return self.function.tool()


class _Grammar(Body):
    syntax: str | None = None
    definition: str | None = None


class _InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    grammar: _Grammar = _Grammar()


class _Custom(Body):
    name: str
    description: str = ""
    format: _InputFormat = _InputFormat()


class CustomTool(Body):
    type: Literal["custom"]
    custom: _Custom

    def tool(self) -> Tool:
        own, grammar = self.custom, self.custom.format.grammar
        return custom_tool(own.name, own.description, grammar.syntax, grammar.definition)


AnyTool = Annotated[FunctionTool | CustomTool, ByType()]


class _Text(Part):
    type: Literal["text", "input_text", "output_text"]
    text: str


class _Thought(Body):
    type: Literal["thinking", "reasoning"]
    thinking: str = ""
    text: str = ""


class _ImageUrl(Body):
    url: str
    detail: str | None = None
    max_dynamic_patch: Count | None = None


class _Image(Part):
    type: Literal["image_url"]
    image_url: _ImageUrl | str


class _FileData(Body):
    idle = {"file_id": "No files are stored, so a file with no data cannot be read."}

    file_data: str | None = None
    filename: str | None = None


class _File(Part):
    type: Literal["file"]
    file: _FileData


class _UnreadablePart(Other):
    expected = "input_audio"


_AnyPart = Annotated[_Text | Refusal | _Thought | _Image | _File | _UnreadablePart, ByType()]


class _CalledFunction(Body):
    name: str | None = None
    arguments: Any = None


class _FunctionCall(Body):
    type: Literal["function"] = "function"
    id: str | None = None
    function: _CalledFunction


class _CalledCustom(Body):
    name: str
    input: str = ""


class _CustomCall(Body):
    type: Literal["custom"]
    id: str | None = None
    custom: _CalledCustom


class ChatMessage(Body):
    refused = {"audio": "this server has written no audio"}

    role: Annotated[
        Literal["system", "developer", "root", "user", "assistant", "tool", "function"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str | list[_AnyPart] = ""
    name: str | None = None
    refusal: str = ""
    tool_calls: list[Annotated[_FunctionCall | _CustomCall, ByType()]] = []
    tool_call_id: str | None = None
    function_call: _CalledFunction | None = None
    tools: list[AnyTool] = []
    # Each server has its own name for the thinking.
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_plan: str | None = None

    def read(self) -> Message:
        role = _ROLES.get(self.role, self.role)
        thinking = self.reasoning_content or self.tool_plan or self.reasoning
        content: Any = self.content or self.refusal
        if not isinstance(content, str):
            thoughts = (part for part in content if isinstance(part, _Thought))
            thinking = thinking or "".join(part.thinking or part.text for part in thoughts)
            content = [_part(part) for part in content if not isinstance(part, _Thought)]
        if role == "tool":
            # An older call has no id, and is answered by its name.
            call_id = self.name if self.role == "function" else self.tool_call_id
            return Message(role, content, call_id=call_id)
        calls = list(self._calls()) if role == "assistant" else []
        if self.name and content and not calls:
            content = _with_speaker(self.name, content)
        return Message(role, content, thinking, calls)

    def _calls(self) -> Iterator[PastCall]:
        for call in self.tool_calls:
            if isinstance(call, _CustomCall):
                yield past_call(call.id, call.custom.name, {"input": call.custom.input})
            else:
                yield past_call(call.id, call.function.name, call.function.arguments)
        if older := self.function_call:
            yield past_call(older.name, older.name, older.arguments)


def _with_speaker(name: str, content: str | Sequence[Any]) -> str | list[Any]:
    if isinstance(content, str):
        return f"{name}: {content}"
    first, rest = content[0], content[1:]
    return [f"{name}: {first}", *rest] if isinstance(first, str) else [f"{name}: ", *content]


def _part(part: _Text | Refusal | _Image | _File | _UnreadablePart) -> str | Image | Unreadable:
    match part:
        case _Text():
            return part.text
        case Refusal():
            return part.refusal
        case _Image(image_url=_ImageUrl() as image):
            return Image(image.url, image.detail, image.max_dynamic_patch)
        case _Image():
            return Image(str(part.image_url))
        case _File():
            return file_part(part.file.filename, part.file.file_data)
    return Unreadable(f"{part.type} part")
