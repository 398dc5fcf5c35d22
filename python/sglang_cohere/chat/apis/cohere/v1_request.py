"""The body of a request to Cohere's /v1/chat."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sglang_cohere.chat.apis.bodies import (
    NEVER_CUT,
    Body,
    Strict,
    because,
)
from sglang_cohere.chat.apis.cohere.shared import (
    CitationMode,
    CohereRequest,
    ResponseFormat,
    schema_of,
)
from sglang_cohere.chat.apis.cohere.v1_replies import ChatView
from sglang_cohere.chat.apis.common import Progress
from sglang_cohere.chat.conversation import (
    Conversation,
    Document,
    Message,
    PastCall,
    Tool,
    past_call,
    tool_of,
)
from sglang_cohere.chat.limits import check_nesting
from sglang_cohere.chat.prompt.tools import PYTHON_TYPES
from sglang_cohere.chat.turn import Turn, TurnMaker

_ROLES: dict[str, Any] = {"USER": "user", "CHATBOT": "assistant", "SYSTEM": "system"}
_JSON_TYPES = {python: kind for kind, python in PYTHON_TYPES.items()}
_JSON_TYPES |= {"list": "array", "dict": "object"}
_Upper = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)


class _Call(Body):
    name: str
    parameters: dict[str, Any] | None = None


class _Result(Body):
    call: _Call
    outputs: list[dict[str, Any]]


class _Message(Body):
    """Clients send our own history back, with fields of their own."""

    role: Annotated[Literal["USER", "CHATBOT", "SYSTEM", "TOOL"], _Upper]
    message: str | None = None
    tool_calls: list[_Call] | None = None
    tool_results: list[_Result] | None = None


class _Parameter(Strict):
    type: str
    description: str | None = None
    required: bool | None = None


class _Tool(Strict):
    name: str
    description: str | None = None
    parameter_definitions: dict[str, _Parameter] | None = None


class ChatRequest(CohereRequest):
    idle = {"prompt_truncation": NEVER_CUT}
    refused = because(
        "it needs Cohere's hosted service", "conversation_id", "connectors", "search_queries_only"
    )

    message: str = ""
    preamble: str | None = None
    chat_history: list[_Message] | None = None
    documents: list[dict[str, Any]] | None = None
    citation_quality: CitationMode = None
    tools: list[_Tool] | None = None
    tool_results: list[_Result] | None = None
    force_single_step: bool | None = None
    response_format: ResponseFormat | None = None
    safety_mode: Literal["CONTEXTUAL", "STRICT", "NONE"] | None = None
    raw_prompting: bool | None = None
    max_input_tokens: int | None = Field(None, ge=1)

    def prepare(self, maker: TurnMaker) -> Turn:
        if not self.raw_prompting:
            turn = super().prepare(maker)
        elif (
            self.preamble or self.chat_history or self.documents or self.tools or self.tool_results
        ):
            raise ValueError("With raw_prompting, message is the whole prompt.")
        else:
            turn = maker.prepare_raw(self.message, schema_of(self.response_format))
        if len(turn.prompt_ids) > (self.max_input_tokens or len(turn.prompt_ids)):
            raise ValueError(
                f"The prompt has {len(turn.prompt_ids)} tokens, which is more than "
                "max_input_tokens. This server does not cut a prompt."
            )
        return turn

    def view(self, turn: Turn, progress: Sequence[Progress]) -> ChatView:
        return ChatView(
            turn, progress, [one.model_dump(exclude_none=True) for one in self._history()]
        )

    def _history(self) -> list[_Message]:
        history = list(self.chat_history or ())
        question = [_Message(role="USER", message=self.message)] * bool(self.message)
        results = [_Message(role="TOOL", tool_results=self.tool_results)] * bool(self.tool_results)
        # Results follow their calls, which are in the history only in multi-step use.
        awaits_results = history and history[-1].tool_calls
        return history + (results + question if awaits_results else question + results)

    def conversation(self) -> Conversation:
        if not self.message and not self.tool_results:
            raise ValueError("message cannot be empty, unless there are tool_results.")
        preamble = [Message("system", self.preamble)] if self.preamble else []
        must_answer = self.force_single_step and self.tool_results
        return Conversation(
            messages=preamble + list(_messages(self._history())),
            documents=[_document(one, index) for index, one in enumerate(self.documents or ())],
            tools=list(map(_tool, self.tools or ())),
            tool_choice="none" if must_answer else "auto",
            citations=self.citation_quality or "ENABLED",
            json_schema=schema_of(self.response_format),
            safety_mode="OFF" if self.safety_mode == "NONE" else self.safety_mode,
        )


def _messages(history: list[_Message]) -> Iterator[Message]:
    """Calls have no ids in this API, so a result belongs to the earliest equal call."""
    waiting: dict[str, list[str | None]] = {}

    def numbered(calls: list[_Call], place: int) -> list[PastCall]:
        made = [
            past_call(f"{c.name}:{place}:{n}", c.name, c.parameters) for n, c in enumerate(calls)
        ]
        for call, own in zip(calls, made, strict=True):
            waiting.setdefault(_key(call), []).append(own.id)
        return made

    for place, entry in enumerate(history):
        if entry.role != "TOOL":
            calls = numbered(entry.tool_calls or [], place) if entry.role == "CHATBOT" else []
            yield Message(_ROLES[entry.role], entry.message or "", calls=calls)
        results = entry.tool_results or []
        if unstated := [result.call for result in results if not waiting.get(_key(result.call))]:
            yield Message("assistant", calls=numbered(unstated, place))
        for result in results:
            ids = waiting[_key(result.call)]
            outputs = [Document(None, output) for output in result.outputs]
            yield Message("tool", outputs, call_id=ids.pop(0) if len(ids) > 1 else ids[0])


def _key(call: _Call) -> str:
    return json.dumps([call.name, call.parameters or {}], sort_keys=True)


def _document(fields: dict[str, Any], index: int) -> Document:
    check_nesting(fields)
    excluded = fields.get("_excludes") or []
    if not isinstance(excluded, list) or not all(isinstance(name, str) for name in excluded):
        raise ValueError(f'_excludes of document {index} must be a list of names, as in ["url"].')
    data = {key: value for key, value in fields.items() if key not in ("id", "_excludes")}
    hidden = {name: data.pop(name) for name in excluded if name in data}
    return Document(str(fields.get("id") or f"doc_{index}"), data, hidden)


def _tool(tool: _Tool) -> Tool:
    definitions = tool.parameter_definitions or {}
    schema = {
        "type": "object",
        "properties": {name: _schema(own) for name, own in definitions.items()},
        "required": [name for name, own in definitions.items() if own.required],
    }
    return tool_of(tool.name, tool.description, schema, strict=False)


def _schema(parameter: _Parameter) -> dict[str, Any]:
    """The type is Python's, such as `List[str]`. What JSON's cannot say joins the description."""
    outer = re.split(r"\W", parameter.type)[0].lower()
    kind = _JSON_TYPES.get(outer) or (outer if outer in _JSON_TYPES.values() else None)
    is_plain = kind and outer == parameter.type.lower()
    notes = (parameter.description, None if is_plain else f"({parameter.type})")
    return {**({"type": kind} if kind else {}), "description": " ".join(filter(None, notes))}
