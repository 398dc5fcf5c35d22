"""The body of a request to /v1/responses, or to its routes that compact and count."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sglang_cohere.chat.apis.bodies import (
    FOR_THE_SERVICE,
    NEVER_CUT,
    Body,
    ByType,
    Json,
    Other,
    because,
)
from sglang_cohere.chat.apis.common import Count, Framing, Progress
from sglang_cohere.chat.apis.openai.responses_items import (
    CompactionTrigger,
    Item,
    MoreTools,
    ReasoningOptions,
    Said,
    Update,
    messages_of,
)
from sglang_cohere.chat.apis.openai.responses_replies import ResponseView, SummaryView
from sglang_cohere.chat.apis.openai.responses_tools import AnyTool, Toolbox
from sglang_cohere.chat.apis.openai.shared import (
    NO_PADDING,
    NO_VERBOSITY,
    FormatKind,
    OpenaiRequest,
    ToolMode,
    answer_schema,
    reasons_at,
)
from sglang_cohere.chat.conversation import Conversation, Message, document_of
from sglang_cohere.chat.turn import Turn

_SUMMARISE = (
    "This conversation is about to be replaced by a summary, from which you will carry on. Write "
    "that summary now. Give the task, the decisions made, the work that is done, the work that is "
    "left, and every name, path and figure that you will need. Call no tool."
)
_MAX_SUMMARY_TOKENS = 4096


class _NamedTool(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: ToolMode = "auto"
    tools: list[dict[str, Any]]


class _BuiltInChoice(Other):
    expected = (
        r"(file|web)_search\w*|computer\w*|image_generation|code_interpreter|mcp|apply_patch|shell"
        r"|programmatic_tool_calling"
    )


class _Format(Body):
    type: FormatKind = "text"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    description: str | None = None
    # A reply repeats these two. A schema is always enforced.
    name: str = "answer"
    strict: bool = True

    def schema_of_answer(self) -> Json | None:
        return answer_schema("text.format", self.type, self.schema_, self.description)


class _TextOptions(Body):
    idle = {"verbosity": NO_VERBOSITY}

    format: _Format = _Format()


def _as_items(value: Any) -> Any:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    return list(map(_with_type, value)) if isinstance(value, list) else value


def _with_type(item: Any) -> Any:
    """A reference may leave out its type, as a message may."""
    is_reference = isinstance(item, dict) and item.keys() == {"id"}
    return {"type": "item_reference", **item} if is_reference else item


class ResponsesRequest(OpenaiRequest):
    idle = {
        **because(FOR_THE_SERVICE, "access_programs", "background_options", "storage_routing"),
        **because(NEVER_CUT, "truncation", "context_management", "image"),
        "max_tool_calls": "It limits built-in tools, and the model is offered none.",
        "personality": NO_VERBOSITY,
        "stream_options": NO_PADDING,
    }
    refused = {
        "conversation": "this server stores no conversations",
        "prompt": "this server stores no prompt templates",
    }

    input: Annotated[list[Item], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    tools: list[AnyTool] = []
    tool_choice: ToolMode | Annotated[_NamedTool | _AllowedTools | _BuiltInChoice, ByType()] = (
        "auto"
    )
    text: _TextOptions = _TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: Count | None = None
    include: list[str] = []
    metadata: dict[str, str] = {}
    store: bool = True
    previous_response_id: str | None = None
    background: bool = False
    request_id: str | None = None
    """SGLang's way to choose the id of the response."""

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        found = (tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools)
        return Toolbox([*self.tools, *found])

    @property
    def compacts(self) -> bool:
        return bool(self.input) and isinstance(self.input[-1], CompactionTrigger)

    def conversation(self) -> Conversation:
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += messages_of(self.input)
        # A summary's prompt keeps the tools, so that it begins as the cached one does.
        mode, allowed = ("none", None) if self.compacts else self._choice()
        options = [self.reasoning, *(i.reasoning for i in self.input if isinstance(i, Update))]
        efforts = [one.effort for one in options if one.effort is not None]
        return Conversation(
            messages=messages + [Message("user", _SUMMARISE)] * self.compacts,
            documents=list(map(document_of, self.documents)),
            tools=self.toolbox.tools,
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls,
            citations=self.citation_options.mode,
            json_schema=None if self.compacts else self.text.format.schema_of_answer(),
            reasoning=reasons_at(efforts[-1]) if efforts else None,
            thinking_budget=self.thinking_budget,
            safety_mode=self.safety_mode,
            variables=self.chat_template_kwargs,
        )

    def settings(self) -> Json:
        return super().settings() | {
            "max_new_tokens": _MAX_SUMMARY_TOKENS if self.compacts else self.max_output_tokens,
            "return_logprob": "message.output_text.logprobs" in self.include,
            "rid": self.request_id,
            "background": self.background,
        }

    def view(self, turn: Turn, progress: Sequence[Progress]) -> ResponseView:
        seals = "reasoning.encrypted_content" in self.include
        kind = SummaryView if self.compacts else ResponseView
        return kind(turn, progress, self._repeated(turn), self.toolbox, seals)

    @staticmethod
    def framing(accepted: str) -> Framing:
        return Framing.EVENTS_AND_DONE

    def _choice(self) -> tuple[ToolMode, list[str] | None]:
        match self.tool_choice:
            case _NamedTool(name=name, namespace=namespace):
                return "required", [self.toolbox.name_for(name, namespace)]
            case _AllowedTools(mode=mode, tools=tools):
                named = (tool for tool in tools if "name" in tool)
                return mode, [self.toolbox.name_for(t["name"], t.get("namespace")) for t in named]
            case _BuiltInChoice(type=kind):
                raise ValueError(f"tool_choice asks for {kind}, which this server does not have.")
            case mode:
                return mode, None

    def _repeated(self, turn: Turn) -> Json:
        """The settings that a response lists, as they really took effect."""
        wanted, choice = self.text.format, self.tool_choice
        is_plain = wanted.type != "json_schema"
        same = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store"}
        same |= {"previous_response_id", "background", "top_logprobs"}
        return self.model_dump(include=same) | {
            "id": self.request_id,
            "model": self.model or "default",
            "tools": self.toolbox.offered,
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "text": {
                "format": {"type": wanted.type} if is_plain else wanted.model_dump(by_alias=True)
            },
            "reasoning": {"effort": "medium" if turn.reasons else "none", "summary": "detailed"},
            "temperature": 1.0 if self.temperature is None else self.temperature,
            "top_p": self.top_p or 1.0,
            "presence_penalty": self.presence_penalty or 0,
            "frequency_penalty": self.frequency_penalty or 0,
            "truncation": "disabled",
            "service_tier": "default",
            **dict.fromkeys(("max_tool_calls", "safety_identifier", "prompt_cache_key")),
        }


class CompactRequest(ResponsesRequest):
    model: str

    @property
    def compacts(self) -> bool:
        return True

    def compacted(self, response: Json) -> Json:
        """The user's own words stay, and the summary stands for everything else."""
        said = (item for item in self.input if isinstance(item, Said) and item.role == "user")
        kept = [
            {
                "type": "message",
                "id": f"msg_{response['id']}_{place}",
                "role": "user",
                "status": "completed",
                "content": [{"type": "input_text", "text": text}],
            }
            for place, message in enumerate(messages_of(said))
            if (text := message.text)
        ]
        frame = {name: response[name] for name in ("id", "created_at", "usage")}
        return {**frame, "object": "response.compaction", "output": kept + response["output"]}
