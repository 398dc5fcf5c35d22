"""The bodies of requests to Ollama's /api/chat and /api/generate."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from sglang_cohere.chat.apis.common import ApiRequest, Json
from sglang_cohere.chat.apis.ollama_replies import OllamaView, loaded_reply
from sglang_cohere.chat.conversation import (
    Conversation,
    Image,
    Message,
    PastCall,
    document_of,
    past_call,
    tool_of,
)
from sglang_cohere.chat.turn import Turn, TurnMaker

# They tell Ollama how to load a model, which here the server's flags have settled.
_LOADING_OPTIONS = {
    *("num_ctx", "num_batch", "num_gpu", "num_keep", "num_thread", "main_gpu", "numa", "low_vram"),
    *("f16_kv", "logits_all", "vocab_only", "use_mmap", "use_mlock", "embedding_only"),
}
# Samplers that SGLang lacks, each with the values that leave it off.
_NEUTRAL_OPTIONS = {"mirostat": (0,), "tfs_z": (1,), "typical_p": (1,), "repeat_last_n": (-1,)}


class _Options(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    num_predict: int | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, lt=2**63)
    stop: list[str] | str | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    def settings(self) -> dict[str, Any]:
        for name, value in (self.model_extra or {}).items():
            is_idle = name in _LOADING_OPTIONS or value in (None, *_NEUTRAL_OPTIONS.get(name, ()))
            if not is_idle:
                raise ValueError(f"This server does not have the option {name}.")
        same = {"temperature", "top_p", "min_p", "stop", "presence_penalty", "frequency_penalty"}
        # Ollama takes a negative number for no limit and for no seed.
        own = {
            "max_completion_tokens": self.num_predict if (self.num_predict or 0) > 0 else None,
            "seed": None if (self.seed or 0) < 0 else self.seed,
            "top_k": -1 if self.top_k == 0 else self.top_k,
            "repetition_penalty": self.repeat_penalty,
        }
        return {k: v for k, v in (self.model_dump(include=same) | own).items() if v is not None}


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] | str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _WithFunction(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_WithFunction] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _OllamaRequest(ApiRequest):
    stream: bool | None = True
    format: Literal["", "json"] | dict[str, Any] | None = None
    options: _Options | None = None
    think: bool | Literal["low", "medium", "high"] | None = None
    keep_alive: float | str | None = None
    """The model stays loaded, whatever this says."""
    logprobs: bool | None = None
    documents: list[Any] | None = None

    def settings(self) -> dict[str, Any]:
        return (self.options or _Options()).settings() | {"logprobs": bool(self.logprobs)}

    def _conversation(self, messages: list[_Message], tools: list[_WithFunction]) -> Conversation:
        functions = [tool.function for tool in tools]
        return Conversation(
            messages=list(_messages(messages)),
            documents=list(map(document_of, self.documents or ())),
            tools=[tool_of(f.name, f.description, f.parameters, strict=False) for f in functions],
            json_schema=self._schema(),
            reasoning=None if self.think is None else bool(self.think),
        )

    def _schema(self) -> dict[str, Any] | None:
        return self.format if isinstance(self.format, dict) else {} if self.format else None


class ChatRequest(_OllamaRequest):
    messages: list[_Message] | None = None
    tools: list[_WithFunction] | None = None

    def prepare(self, maker: TurnMaker) -> Turn:
        return maker.prepare(self._conversation(self.messages or [], self.tools or []))

    def view(self, turn: Turn) -> OllamaView:
        return OllamaView(turn, self.model, is_chat=True)

    def immediate_reply(self) -> Json | None:
        return None if self.messages else loaded_reply(self.model, is_chat=True)


class GenerateRequest(_OllamaRequest):
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    suffix: str | None = None
    template: str | None = None
    context: list[int] | None = None

    def prepare(self, maker: TurnMaker) -> Turn:
        lacking = ["suffix", "template", "context"]
        for name in lacking + (["system", "images", "documents"] if self.raw else []):
            if getattr(self, name):
                raise ValueError(f"This server takes no {name} here. Use /api/chat.")
        if self.raw:
            return maker.prepare_raw(self.prompt or "", self._schema())
        messages = [_Message(role="system", content=self.system)] if self.system else []
        messages.append(_Message(role="user", content=self.prompt, images=self.images))
        return maker.prepare(self._conversation(messages, []))

    def view(self, turn: Turn) -> OllamaView:
        return OllamaView(turn, self.model, is_chat=False)

    def immediate_reply(self) -> Json | None:
        return None if self.prompt or self.images else loaded_reply(self.model, is_chat=False)


def _messages(messages: list[_Message]) -> Iterator[Message]:
    """A result with no id belongs to the first open call of its tool, or else the first of all."""
    calls: list[PastCall] = []
    waiting: list[PastCall] = []
    for place, message in enumerate(messages):
        text = message.content or ""
        content: Any = [*map(Image, message.images), text] if message.images else text
        if message.role == "tool":
            if not calls:
                # Ollama takes a result whose call the history leaves out.
                calls = waiting = [PastCall(str(place), message.tool_name or "tool", {})]
                yield Message("assistant", calls=list(calls))
            named = (
                c for c in waiting if c.id == message.tool_call_id or c.name == message.tool_name
            )
            answered = min(named, key=lambda c: c.id != message.tool_call_id, default=None)
            answered = answered or (waiting or calls[-1:])[0]
            waiting = [call for call in waiting if call is not answered]
            yield Message("tool", content, call_id=answered.id)
            continue
        stated = message.tool_calls or [] if message.role == "assistant" else []
        calls = waiting = [
            past_call(call.id or f"{place}:{n}", call.function.name, call.function.arguments)
            for n, call in enumerate(stated)
        ]
        yield Message(message.role, content, message.thinking, calls)
