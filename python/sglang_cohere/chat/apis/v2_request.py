"""The body of a v2 request. A field that is not listed here is refused."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from sglang_cohere.chat.conversation import (
    Conversation,
    Document,
    Image,
    Message,
    document_of,
    past_call,
    tool_of,
)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _ThinkingPart(_Strict):
    type: Literal["thinking"]
    thinking: str


class _ImageUrl(_Strict):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class _ImagePart(_Strict):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _DocumentPart(_Strict):
    type: Literal["document"]
    document: dict[str, Any]


class _CalledFunction(_Strict):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(BaseModel):
    id: str | None = None
    function: _CalledFunction


class _System(_Strict):
    role: Literal["system"]
    content: str | list[_TextPart]


class _User(_Strict):
    role: Literal["user"]
    content: str | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]]


class _Assistant(BaseModel):
    """Clients send our own message back, with its citations and fields of their own."""

    role: Literal["assistant"]
    content: (
        str | list[Annotated[_TextPart | _ThinkingPart, Field(discriminator="type")]] | None
    ) = None
    tool_plan: str | None = None
    tool_calls: list[_Call] | None = None


class _Result(BaseModel):
    role: Literal["tool"]
    tool_call_id: str
    content: str | list[Annotated[_TextPart | _DocumentPart, Field(discriminator="type")]]


class _Function(_Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(_Strict):
    type: Literal["function"] = "function"
    function: _Function


class CitationOptions(_Strict):
    mode: Annotated[
        Literal["ENABLED", "DISABLED", "FAST", "ACCURATE", "OFF"] | None,
        BeforeValidator(lambda mode: mode.upper() if isinstance(mode, str) else mode),
    ] = None


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object"]
    json_schema: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("json_schema", "schema")
    )


class _Thinking(_Strict):
    type: Literal["enabled", "disabled"] = "enabled"
    token_budget: int | None = Field(None, ge=0)


SafetyMode = Literal["CONTEXTUAL", "STRICT", "OFF"]


class ChatRequest(_Strict):
    model: str | None = None
    messages: list[Annotated[_System | _User | _Assistant | _Result, Field(discriminator="role")]]
    stream: bool | None = None
    tools: list[_Tool] | None = None
    strict_tools: bool | None = None
    tool_choice: Literal["REQUIRED", "NONE"] | None = None
    documents: list[Any] | None = None
    citation_options: CitationOptions | None = None
    response_format: _ResponseFormat | None = None
    safety_mode: SafetyMode | None = None
    thinking: _Thinking | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[Annotated[str, Field(min_length=1)]] | None = Field(None, max_length=5)
    temperature: float | None = Field(None, ge=0)
    p: float | None = Field(None, gt=0, le=1)
    k: int | None = Field(None, ge=0, le=500)
    seed: int | None = Field(None, ge=0, lt=2**64)
    frequency_penalty: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=0, le=1)
    logprobs: bool | None = None
    priority: int | None = Field(None, ge=0, le=999)
    # These two fields are SGLang's, and not part of Cohere's API.
    custom_logit_processor: str | None = None
    custom_params: dict[str, Any] | None = None
    # SGLang's router adds these, to pair a prefill server with a decode server.
    bootstrap_host: str | None = None
    bootstrap_port: int | None = Field(None, ge=0, lt=2**16)
    bootstrap_room: int | None = Field(None, ge=0, lt=2**64)
    routed_dp_rank: int | None = Field(None, ge=0)
    disagg_prefill_dp_rank: int | None = Field(None, ge=0)

    def conversation(self) -> Conversation:
        functions = [tool.function for tool in self.tools or ()]
        is_json = self.response_format and self.response_format.type == "json_object"
        return Conversation(
            messages=list(map(_message, self.messages)),
            documents=list(map(document_of, self.documents or ())),
            tools=[
                tool_of(f.name, f.description, f.parameters, self.strict_tools or f.strict)
                for f in functions
            ],
            tool_choice="auto"
            if not self.tool_choice
            else "none"
            if self.tool_choice == "NONE"
            else "required",
            citations=(self.citation_options and self.citation_options.mode) or "ENABLED",
            json_schema=(self.response_format.json_schema or {})
            if self.response_format and is_json
            else None,
            reasoning=self.thinking.type == "enabled" if self.thinking else None,
            thinking_budget=self.thinking.token_budget if self.thinking else None,
            safety_mode=self.safety_mode,
        )

    def routing(self) -> dict[str, Any]:
        names = {name for name in self.model_fields_set if name.startswith("bootstrap_")}
        return self.model_dump(include=names | {"routed_dp_rank", "disagg_prefill_dp_rank"})

    def sampling(self) -> dict[str, Any]:
        """The sampling fields of SGLang's chat request, with the hosted service's defaults."""
        return {
            "max_completion_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "temperature": 0.3 if self.temperature is None else self.temperature,
            "top_p": self.p or 0.75,
            "top_k": self.k or -1,
            "seed": None if self.seed is None else self.seed % 2**63,
            "frequency_penalty": self.frequency_penalty or 0,
            "presence_penalty": self.presence_penalty or 0,
            "logprobs": bool(self.logprobs),
            "stream": bool(self.stream),
            "custom_logit_processor": self.custom_logit_processor,
            "custom_params": self.custom_params,
        }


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
