"""The items of the Responses API, read into messages."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from sglang_cohere.chat.apis.bodies import CALLS_DIRECTLY, Body, ByType, Other, because
from sglang_cohere.chat.apis.openai.responses_tools import SEARCH, AnyTool, flat_name
from sglang_cohere.chat.apis.openai.shared import NO_VERBOSITY, Effort, Part, Refusal, file_part
from sglang_cohere.chat.apis.sealing import unsealed
from sglang_cohere.chat.conversation import Image, Message, PastCall, Unreadable, past_call

_SUMMARY = "The conversation so far was replaced by this summary:\n\n"
_NO_FILES = "No files are stored or fetched, so a part with no data cannot be read."


class _Text(Part):
    idle = because("It describes an earlier reply.", "annotations", "logprobs")

    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


class _Image(Part):
    idle = {"file_id": _NO_FILES}

    type: Literal["input_image"]
    image_url: str | None = None
    detail: str | None = None


class _File(Part):
    idle = {**because(_NO_FILES, "file_id", "file_url"), "detail": "It is for PDF files."}

    type: Literal["input_file"]
    file_data: str | None = None
    filename: str | None = None


class _UnreadablePart(Other):
    expected = "input_audio|input_video_reference"


_AnyPart = Annotated[_Text | Refusal | _Image | _File | _UnreadablePart, ByType()]


class _Item(Body):
    idle = {
        **because("It is a record that only the client needs.", "id", "status"),
        **because(CALLS_DIRECTLY, "async", "caller"),
    }


class Said(_Item):
    idle = {"phase": "Text beside a call is commentary, and other text is the answer."}

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_AnyPart] = ""


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: list[_Text] = []
    summary: list[_Text] = []
    encrypted_content: str = ""

    def text(self) -> str:
        whole = "".join(part.text for part in self.content) or unsealed(self.encrypted_content)
        return whole or "\n".join(part.text for part in self.summary)


class _Call(_Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str = ""

    def call(self) -> PastCall:
        arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
        return past_call(self.call_id, flat_name(self.name, self.namespace), arguments)


class _Result(_Item):
    idle = because("The call has it.", "name", "namespace")

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: str | list[_AnyPart] = ""


class _SearchCall(_Item):
    idle = {"execution": "The search is over, whoever ran it."}

    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: Any = None


class MoreTools(_Item):
    """Its tools join those of the request."""

    idle = {**_SearchCall.idle, "role": "It is always the developer."}

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: list[AnyTool] = []


class ReasoningOptions(Body):
    idle = {
        **because("The summary is always the whole thinking.", "summary", "generate_summary"),
        "context": "The model sees all thinking that comes back, if its template prints it.",
        **because("Cohere's models have one way to reason.", "mode", "experimental"),
    }

    effort: Effort | None = None


class _TextUpdate(Body):
    idle = {"verbosity": NO_VERBOSITY}
    refused = {"format": "an item cannot change the request's text.format"}


class Update(_Item):
    refused = {"tools": "an item cannot change the request's tools"}

    type: Literal["configuration_update"]
    reasoning: ReasoningOptions = ReasoningOptions()
    text: _TextUpdate = _TextUpdate()


class _Time(_Item):
    type: Literal["current_time_reminder"]
    current_time: str


class _Compaction(_Item):
    type: Literal["compaction", "compaction_summary"]
    encrypted_content: str


class CompactionTrigger(_Item):
    type: Literal["compaction_trigger"]


class Reference(Body):
    type: Literal["item_reference"]
    id: str


class _Record(Other):
    """What a built-in tool did while another server held the conversation."""

    expected = r"\w+_call(_output)?|mcp_\w+|program(_output)?|reasoning_deadline"


Item = Annotated[
    Said
    | _Reasoning
    | _Call
    | _Result
    | _SearchCall
    | MoreTools
    | Update
    | _Time
    | _Compaction
    | CompactionTrigger
    | Reference
    | _Record,
    ByType(),
]


def messages_of(items: Iterable[Item]) -> list[Message]:
    """The thinking, the text and the calls of one reply are separate items, and one message."""
    messages: list[Message] = []
    for message in filter(None, map(_message, items)):
        last = messages[-1] if messages else None
        if last and last.role == message.role == "assistant" and _goes_on(last, message):
            messages[-1] = dataclasses.replace(
                last,
                content=_joined([last.text, message.text]) or "",
                thinking=_joined([last.thinking, message.thinking]),
                calls=[*last.calls, *message.calls],
            )
        else:
            messages.append(message)
    return messages


def _goes_on(reply: Message, more: Message) -> bool:
    return bool(reply.calls or more.calls or not reply.text)


def _joined(texts: Sequence[str | None]) -> str | None:
    return "\n".join(filter(None, texts)) or None


def _message(item: Item) -> Message | None:
    match item:
        case Said():
            role: Any = "system" if item.role == "developer" else item.role
            return Message(role, _content(item.content))
        case _Reasoning() if thinking := item.text():
            return Message("assistant", thinking=thinking)
        case _Call():
            return Message("assistant", calls=[item.call()])
        case _SearchCall() if item.call_id:
            return Message("assistant", calls=[past_call(item.call_id, SEARCH, item.arguments)])
        case _Result():
            role = "tool" if item.call_id else "user"
            return Message(role, _content(item.output), call_id=item.call_id)
        case MoreTools() if item.call_id:
            found = f"Found {len(item.tools)} tools or namespaces, which are now among your tools."
            return Message("tool", found, call_id=item.call_id)
        case _Time():
            return Message("system", f"The time is {item.current_time}.")
        case _Compaction():
            summary = unsealed(item.encrypted_content)
            lost = Unreadable("summary that another server has encrypted").note
            return Message("user", lost if summary is None else _SUMMARY + summary)
        case _Record():
            return Message("system", Unreadable(f"{item.type} item").note)
    return None


def _content(content: str | Sequence[_AnyPart]) -> str | list[str | Image | Unreadable]:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: _AnyPart) -> str | Image | Unreadable:
    match part:
        case _Text():
            return part.text
        case Refusal():
            return part.refusal
        case _Image(image_url=url):
            return Image(url, part.detail) if url else Unreadable("image that has no URL")
        case _File():
            return file_part(part.filename, part.file_data)
    return Unreadable(f"{part.type} part")
