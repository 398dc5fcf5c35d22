"""What OpenAI's two APIs share: settings, errors, formats, tools and files."""

import base64
import json
from typing import Annotated, Any, Literal

from pydantic import Field

from sglang_cohere.chat.apis.bodies import (
    CACHES_ALWAYS,
    FOR_THE_SERVICE,
    Body,
    Json,
    because,
    sentence_for,
)
from sglang_cohere.chat.apis.cohere.v2_request import CitationOptions, SafetyMode
from sglang_cohere.chat.apis.common import ApiRequest, Count, Integer
from sglang_cohere.chat.conversation import Image, Tool, Unreadable, tool_of
from sglang_cohere.chat.limits import PromptTooLongError

NO_VERBOSITY = "Cohere's templates have no such setting."
NO_PADDING = "Events are never padded."
Effort = str | float
ToolMode = Literal["auto", "required", "none"]
FormatKind = Literal["text", "json_object", "json_schema"]

_TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class NotStoredError(ValueError):
    """A request names a response or an item that this server does not hold."""


class Part(Body):
    idle = {"prompt_cache_breakpoint": CACHES_ALWAYS}


class Refusal(Body):
    type: Literal["refusal"]
    refusal: str


class _Sampling(Body):
    """Each goes to SGLang under its own name. Only the first four are OpenAI's."""

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    stop: str | list[str] | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    priority: Integer | None = None
    session_id: str | None = None


class OpenaiRequest(ApiRequest, _Sampling):
    idle = {
        **because(CACHES_ALWAYS, "prompt_cache_key", "prompt_cache_options"),
        "prompt_cache_retention": CACHES_ALWAYS,
        **because(FOR_THE_SERVICE, "safety_identifier", "service_tier", "user"),
    }
    refused = {"moderation": "this server has no moderation model"}

    top_logprobs: Count = 0
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    # These are Cohere's.
    documents: list[Any] = []
    citation_options: CitationOptions = CitationOptions()
    safety_mode: SafetyMode | None = None
    thinking_budget: Annotated[Any, Field(json_schema_extra={"type": "integer"})] = None

    def settings(self) -> Json:
        own = {"top_logprobs_num": self.top_logprobs}
        return super().settings() | self.fields_from(_Sampling) | own

    @staticmethod
    def error(status: int, cause: Exception) -> Json:
        if isinstance(cause, PromptTooLongError):
            message = f"This model's maximum context length is {cause.limit} tokens. {cause}"
            return error_body(status, message, "context_length_exceeded")
        code = "previous_response_not_found" if isinstance(cause, NotStoredError) else None
        return error_body(status, sentence_for(cause), code)


def error_body(status: int, message: str, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def reasons_at(effort: Effort | None) -> bool | None:
    """Cohere's models have a switch for reasoning, and no levels."""
    return None if effort is None else effort not in ("none", "off")


def answer_schema(
    field: str, kind: FormatKind, schema: Json | None, description: str | None
) -> Json | None:
    """None for free text. `field` is where the request gave the format."""
    if kind != "json_schema":
        return {} if kind == "json_object" else None
    if schema is None:
        raise ValueError(f"A {field} of type json_schema needs a schema.")
    return {"description": description} | schema if description else schema


def custom_tool(name: str, description: str, syntax: str | None, grammar: str | None) -> Tool:
    """A tool that takes free text. The model knows only JSON, so the text is one argument."""
    rules = f"\nThe input must follow this {syntax} grammar:\n{grammar}" if grammar else ""
    return tool_of(name, description + rules, _TEXT_INPUT, strict=False)


def custom_input(arguments: str) -> str:
    """The text for such a tool. Other arguments go to it whole, so that it can complain."""
    fields = json.loads(arguments)
    is_plain = fields.keys() == {"input"} and isinstance(fields["input"], str)
    return fields["input"] if is_plain else arguments


def file_part(name: str | None, data: str | None) -> str | Image | Unreadable:
    """An image or a text file is read. `data` is base64, with or without a data URL around it."""
    if not data:
        return Unreadable("file that is not sent inline")
    header, _, encoded = data.rpartition(",")
    if header.startswith("data:image/"):
        return Image(data)
    try:
        text = base64.b64decode(encoded, validate=True).decode("utf-8-sig")
    except ValueError:
        return Unreadable("file that is not UTF-8 text or an image")
    if text.startswith("%PDF-"):
        return Unreadable("PDF file")
    return f"The file {name}:\n{text}" if name else text
