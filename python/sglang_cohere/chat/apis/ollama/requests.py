"""The bodies of requests to Ollama's /api/chat and /api/generate."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from sglang_cohere.chat.apis.bodies import (
    Body,
    Json,
    because,
    sentence_for,
)
from sglang_cohere.chat.apis.common import ApiRequest, Count, Framing, Progress
from sglang_cohere.chat.apis.ollama.replies import OllamaView, loaded_reply
from sglang_cohere.chat.conversation import (
    Conversation,
    Image,
    Message,
    PastCall,
    document_of,
    past_call,
    tool_of,
    with_open_end,
)
from sglang_cohere.chat.limits import PromptTooLongError
from sglang_cohere.chat.turn import Turn, TurnMaker

_LOADING = "It tells Ollama how to load a model, which here the server's flags have settled."


class _Options(Body):
    idle = {
        **because(_LOADING, "num_ctx", "num_batch", "num_gpu", "num_keep", "num_thread", "numa"),
        **because(_LOADING, "main_gpu", "low_vram", "f16_kv", "logits_all", "vocab_only"),
        **because(_LOADING, "use_mmap", "use_mlock", "embedding_only"),
        **because("It tunes mirostat, which is off.", "mirostat_tau", "mirostat_eta"),
        "penalize_newline": "Ollama ignores it too.",
    }
    refused = {"mirostat": "SGLang has no such sampler"}

    num_predict: int | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, lt=2**63)
    stop: list[str] | str | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    """0 switches the penalty off. With any other value it looks at the whole reply."""
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    tfs_z: float = 1
    typical_p: float = 1

    def settings(self) -> Json:
        for name, value in {"tfs_z": self.tfs_z, "typical_p": self.typical_p}.items():
            if value < 1:
                raise ValueError(f"{name} must be 1, because SGLang has no such sampler.")
        same = {"temperature", "top_p", "min_p", "stop", "presence_penalty", "frequency_penalty"}
        # Ollama takes a negative number for no limit and for no seed.
        return self.model_dump(include=same) | {
            "max_new_tokens": self.num_predict if (self.num_predict or 0) > 0 else None,
            "sampling_seed": None if (self.seed or 0) < 0 else self.seed,
            "top_k": -1 if self.top_k == 0 else self.top_k,
            "repetition_penalty": self.repeat_penalty if self.repeat_last_n else 1.0,
        }


class _Function(Body):
    name: str
    arguments: dict[str, Any] | str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _WithFunction(Body):
    idle = {"type": "Every tool is a function."}

    id: str | None = None
    function: _Function


class _Message(Body):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_WithFunction] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaRequest(ApiRequest):
    idle = {"keep_alive": "The model stays loaded."}

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] | None = None
    options: _Options = _Options()
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    documents: list[Any] | None = None

    def settings(self) -> Json:
        own = {"return_logprob": self.logprobs, "top_logprobs_num": self.top_logprobs}
        return super().settings() | self.options.settings() | own

    @staticmethod
    def framing(accepted: str) -> Framing:
        return Framing.LINES

    @staticmethod
    def error(status: int, cause: Exception) -> Json:
        is_too_long = isinstance(cause, PromptTooLongError)
        opening = "prompt too long; exceeded max context length. " if is_too_long else ""
        return {"error": opening + sentence_for(cause)}

    def _conversation(self, messages: list[_Message], tools: list[_WithFunction]) -> Conversation:
        functions = [tool.function for tool in tools]
        return Conversation(
            messages=list(_messages(messages)),
            documents=list(map(document_of, self.documents or ())),
            tools=[tool_of(f.name, f.description, f.parameters, strict=False) for f in functions],
            json_schema=self._schema(),
            reasoning=None if self.think is None else self.think not in (False, "false", "none"),
        )

    def _schema(self) -> dict[str, Any] | None:
        return self.format if isinstance(self.format, dict) else {} if self.format else None


class ChatRequest(OllamaRequest):
    messages: list[_Message] | None = None
    tools: list[_WithFunction] | None = None

    def conversation(self) -> Conversation:
        return with_open_end(self._conversation(self.messages or [], self.tools or []))

    def view(self, turn: Turn, progress: Sequence[Progress]) -> OllamaView:
        return OllamaView(turn, progress, self.model, is_chat=True)

    def immediate_reply(self) -> Json | None:
        return None if self.messages else loaded_reply(self.model, is_chat=True)


class GenerateRequest(OllamaRequest):
    refused = {
        "suffix": "Cohere's formats cannot fill in the middle of a text",
        "template": "the server keeps its own",
        "context": "a conversation belongs on /api/chat",
        **because("this model draws no images", "width", "height", "steps"),
    }

    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None

    def conversation(self) -> Conversation:
        messages = [_Message(role="system", content=self.system)] if self.system else []
        messages.append(_Message(role="user", content=self.prompt, images=self.images))
        return self._conversation(messages, [])

    def prepare(self, maker: TurnMaker) -> Turn:
        if not self.raw:
            return super().prepare(maker)
        if self.system or self.images or self.documents:
            raise ValueError("With raw, prompt is the whole prompt.")
        return maker.prepare_raw(self.prompt or "", self._schema())

    def view(self, turn: Turn, progress: Sequence[Progress]) -> OllamaView:
        return OllamaView(turn, progress, self.model, is_chat=False)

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
