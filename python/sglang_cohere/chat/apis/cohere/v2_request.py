"""The body of a v2 request. A field that is not listed here is refused."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from sglang_cohere.chat.apis.bodies import (
    Body,
    ByType,
    Json,
    Strict,
)
from sglang_cohere.chat.apis.cohere.shared import (
    CitationMode,
    CohereRequest,
    ResponseFormat,
    schema_of,
)
from sglang_cohere.chat.apis.cohere.v2_replies import ReplyView
from sglang_cohere.chat.apis.common import Framing, Progress
from sglang_cohere.chat.conversation import (
    Conversation,
    Document,
    Image,
    Message,
    document_of,
    past_call,
    tool_of,
)
from sglang_cohere.chat.turn import Turn, TurnMaker


class _TextPart(Strict):
    type: Literal["text"]
    text: str


class _ThinkingPart(Strict):
    type: Literal["thinking"]
    thinking: str


class _ImageUrl(Strict):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class _ImagePart(Strict):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _DocumentPart(Strict):
    type: Literal["document"]
    document: dict[str, Any]


class _CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Body):
    type: Literal["function"] = "function"
    id: str | None = None
    function: _CalledFunction


class _System(Strict):
    role: Literal["system"]
    content: str | list[_TextPart]


class _User(Strict):
    role: Literal["user"]
    content: str | list[Annotated[_TextPart | _ImagePart, ByType()]]


class _Assistant(Body):
    """Clients send our own message back, with its citations and fields of their own."""

    idle = {"citations": "They describe an earlier reply."}

    role: Literal["assistant"]
    content: str | list[Annotated[_TextPart | _ThinkingPart, ByType()]] | None = None
    tool_plan: str | None = None
    tool_calls: list[_Call] | None = None


class _Result(Body):
    role: Literal["tool"]
    tool_call_id: str
    content: str | list[Annotated[_TextPart | _DocumentPart | _ImagePart, ByType()]]


class _Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Strict):
    type: Literal["function"] = "function"
    function: _Function


class CitationOptions(Strict):
    mode: CitationMode = None


class _Thinking(Strict):
    type: Literal["enabled", "disabled"] = "enabled"
    token_budget: int | None = Field(None, ge=0)


SafetyMode = Literal["CONTEXTUAL", "STRICT", "OFF"]


class ChatRequest(CohereRequest):
    messages: list[Annotated[_System | _User | _Assistant | _Result, Field(discriminator="role")]]
    tools: list[_Tool] | None = None
    strict_tools: bool | None = None
    tool_choice: Literal["REQUIRED", "NONE"] | None = None
    documents: list[Any] | None = None
    citation_options: CitationOptions | None = None
    response_format: ResponseFormat | None = None
    safety_mode: SafetyMode | None = None
    thinking: _Thinking | None = None
    logprobs: bool | None = None
    priority: int | None = Field(None, ge=0, le=999)

    def conversation(self) -> Conversation:
        functions = [tool.function for tool in self.tools or ()]
        tool_choice: Any = (self.tool_choice or "auto").lower()
        return Conversation(
            messages=list(map(_message, self.messages)),
            documents=list(map(document_of, self.documents or ())),
            tools=[
                tool_of(f.name, f.description, f.parameters, self.strict_tools or f.strict)
                for f in functions
            ],
            tool_choice=tool_choice,
            citations=(self.citation_options and self.citation_options.mode) or "ENABLED",
            json_schema=schema_of(self.response_format),
            reasoning=self.thinking.type == "enabled" if self.thinking else None,
            thinking_budget=self.thinking.token_budget if self.thinking else None,
            safety_mode=self.safety_mode,
        )

    def prepare(self, maker: TurnMaker) -> Turn:
        turn = super().prepare(maker)
        if self.thinking and self.thinking.type == "enabled" and not turn.reasons:
            raise ValueError("thinking cannot be enabled: this model's template has no reasoning.")
        return turn

    def settings(self) -> Json:
        own = {"return_logprob": bool(self.logprobs), "place_in_line": self.priority or None}
        return super().settings() | own

    @staticmethod
    def framing(accepted: str) -> Framing:
        wants_json = "json" in accepted and "event-stream" not in accepted
        return Framing.LINES if wants_json else Framing.EVENTS_AND_DONE

    def view(self, turn: Turn, progress: Sequence[Progress]) -> ReplyView:
        return ReplyView(turn, progress)


def _message(message: _System | _User | _Assistant | _Result) -> Message:
    stated = message.content or ""
    parts = [] if isinstance(stated, str) else stated
    shown = [_part(part) for part in parts if not isinstance(part, _ThinkingPart)]
    content = stated if isinstance(stated, str) else shown
    if isinstance(message, _Assistant):
        thoughts = [part.thinking for part in parts if isinstance(part, _ThinkingPart)]
        calls = [
            past_call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()
        ]
        return Message("assistant", content, message.tool_plan or "".join(thoughts), calls)
    return Message(message.role, content, call_id=getattr(message, "tool_call_id", None))


def _part(part: _TextPart | _ImagePart | _DocumentPart) -> str | Image | Document:
    if isinstance(part, _ImagePart):
        return Image(part.image_url.url, part.image_url.detail)
    return part.text if isinstance(part, _TextPart) else document_of(part.document)
