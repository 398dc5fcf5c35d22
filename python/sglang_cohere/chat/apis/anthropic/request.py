"""The body of a request to /v1/messages, or to its count_tokens."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from sglang_cohere.chat.apis.anthropic.blocks import AnyTool, Said, TextBlock
from sglang_cohere.chat.apis.anthropic.replies import MessageView, Shape, error_body
from sglang_cohere.chat.apis.anthropic.transcript import Transcript
from sglang_cohere.chat.apis.bodies import (
    CACHES_ALWAYS,
    FOR_THE_SERVICE,
    Body,
    Json,
    because,
    sentence_for,
)
from sglang_cohere.chat.apis.common import ApiRequest, Count, Framing, Integer, Progress
from sglang_cohere.chat.conversation import Conversation, document_of, with_open_end
from sglang_cohere.chat.limits import PromptTooLongError
from sglang_cohere.chat.turn import Turn

_MODES: dict[str, Any] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Body):
    idle = {"block_binding": "Any thinking may come back, with any request."}

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class _Format(Body):
    type: Literal["json_schema"] = "json_schema"
    schema_: dict[str, Any] = Field(alias="schema")


class _Output(Body):
    idle = because("Cohere's models have no levels of effort.", "effort", "task_budget")

    format: _Format | None = None


class MessagesRequest(ApiRequest):
    idle = {
        "cache_control": CACHES_ALWAYS,
        **because(FOR_THE_SERVICE, "betas", "billing_policy", "diagnostics", "inference_geo"),
        **because(FOR_THE_SERVICE, "fallback_credit_token", "fallbacks", "metadata", "speed"),
        **because(FOR_THE_SERVICE, "resumption", "server_timeout_minutes", "service_tier"),
        **because(FOR_THE_SERVICE, "user_profile_id", "workspace_id", "container"),
        "context_management": "A history is never edited, so that it stays in the cache.",
    }
    refused = {
        "compaction": "this route does not summarise, and the client must",
        "mcp_servers": "this server connects to no other, and the client must",
        "thread": "this server stores no threads",
    }

    messages: list[Said]
    system: str | list[TextBlock] = ""
    tools: list[AnyTool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: _Format | None = None
    """The older place of `output_config.format`."""
    max_tokens: Count | None = None
    stop_sequences: list[str] = []
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = None
    top_k: Integer | None = None
    # These two are not Anthropic's.
    documents: list[Any] = []
    chat_template_kwargs: dict[str, Any] = {}

    @functools.cached_property
    def transcript(self) -> Transcript:
        return Transcript(self.system, self.messages)

    def conversation(self) -> Conversation:
        said, choice, thinking = self.transcript, self.tool_choice, self.thinking
        wanted = self.output_config.format or self.output_format
        citations = ("ENABLED" if said.locations else "OFF") if said.has_sources else None
        conversation = Conversation(
            messages=said.messages,
            documents=[*said.documents, *map(document_of, self.documents)],
            tools=[tool for stated in (*self.tools, *said.tools) if (tool := stated.tool())],
            tool_choice=_MODES[choice.type],
            allowed_tools=[choice.name or ""] if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            citations=citations,
            json_schema=wanted.schema_ if wanted else None,
            reasoning=thinking.type != "disabled" if thinking else None,
            thinking_budget=thinking.budget_tokens if thinking else None,
            variables=self.chat_template_kwargs,
        )
        return with_open_end(conversation)

    def settings(self) -> Json:
        return super().settings() | {
            "max_new_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k or None,
        }

    def view(self, turn: Turn, progress: Sequence[Progress]) -> MessageView:
        hides = self.thinking is not None and self.thinking.display == "omitted"
        shape = Shape(self.model or "default", self.max_tokens, hides, self.transcript.locations)
        return MessageView(turn, progress, shape)

    @staticmethod
    def framing(accepted: str) -> Framing:
        return Framing.EVENTS

    @staticmethod
    def error(status: int, cause: Exception) -> Json:
        if isinstance(cause, PromptTooLongError):
            # Agents read both numbers from these words.
            message = f"prompt is too long: {cause.tokens} tokens > {cause.limit} maximum"
            return error_body(status, message)
        return error_body(status, sentence_for(cause))
