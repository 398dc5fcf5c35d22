"""The body of a request to /v1/chat/completions, with SGLang's further fields."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from sglang_cohere.chat.apis.bodies import FOR_THE_SERVICE, Body, ByType, Json, because
from sglang_cohere.chat.apis.common import Count, Framing, Integer, Progress
from sglang_cohere.chat.apis.openai.chat_messages import AnyTool, ChatMessage, CustomTool, Function
from sglang_cohere.chat.apis.openai.chat_replies import CompletionView, Extras, Shape
from sglang_cohere.chat.apis.openai.shared import (
    NO_PADDING,
    NO_VERBOSITY,
    Effort,
    FormatKind,
    OpenaiRequest,
    ToolMode,
    answer_schema,
    reasons_at,
)
from sglang_cohere.chat.conversation import Conversation, document_of
from sglang_cohere.chat.turn import Turn, TurnMaker

_MAX_CHOICES = 128


class _Name(Body):
    name: str


class _NamedTool(Body):
    type: Literal["function", "custom"] = "function"
    function: _Name | None = None
    custom: _Name | None = None


class _Allowed(Body):
    mode: ToolMode = "auto"
    tools: list[dict[str, Any]]


class _AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _Schema(Body):
    idle = {"name": "It is only a label.", "strict": "A schema is always enforced."}

    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class _JsonFormat(Body):
    type: FormatKind = "text"
    json_schema: _Schema = _Schema()
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    """SGLang's short form."""

    def schema_of_answer(self) -> Json | None:
        schema = self.schema_ if self.json_schema.schema_ is None else self.json_schema.schema_
        return answer_schema("response_format", self.type, schema, self.json_schema.description)


class _StructuralTag(Body):
    model_config = ConfigDict(extra="allow")

    type: Literal["structural_tag"]


class _StreamOptions(Body):
    idle = {"include_obfuscation": NO_PADDING}

    include_usage: bool | None = None
    continuous_usage_stats: bool = False


class _Thinking(Body):
    """Other servers' ways to switch reasoning, under `thinking` or `reasoning`."""

    type: str | None = None
    enabled: bool | None = None
    effort: Effort | None = None
    token_budget: Any = None
    budget_tokens: Any = None

    def switch(self) -> bool | None:
        stated = self.enabled if self.type is None else self.type != "disabled"
        return reasons_at(self.effort) if stated is None else stated


class _ForSglang(Body):
    """Each goes to SGLang under its own name."""

    n: int = Field(1, ge=1, le=_MAX_CHOICES)
    logit_bias: dict[str, float] | None = None
    regex: str | None = None
    ebnf: str | None = None
    stop_token_ids: list[Integer] | None = None
    stop_regex: str | list[str] | None = None
    no_stop_trim: bool = False
    ignore_eos: bool = False
    lora_path: str | None = None
    rid: str | None = None
    watermark: dict[str, Any] | None = None
    max_dynamic_patch: Count | None = None
    return_hidden_states: bool | Literal["last"] = False
    return_routed_experts: bool = False
    routed_experts_start_len: Count = 0
    return_sampling_mask: bool = False
    sampling_logprobs_mode: Literal["selected", "support"] | None = None
    return_flat_raw_output_top_logprobs: bool = False
    return_flat_raw_sampling_mask: bool = False


class ChatRequest(OpenaiRequest, _ForSglang, Extras):
    idle = {
        **because(FOR_THE_SERVICE, "metadata", "store"),
        "prediction": "It is a hint for speed, and drafts come from the prompt.",
        "verbosity": NO_VERBOSITY,
        "web_search_options": "The vendor's service runs the search, so the model has none.",
        "stream_reasoning": "The thinking is always streamed.",
        "session_params": "SGLang reads it only on /generate.",
        **because("It is for other models.", "task", "min_dynamic_patch", "use_audio_in_video"),
        **because("It is for other models.", "images_config", "video_config"),
        **because("It is for other models.", "mm_processor_kwargs", "doc_split_options"),
    }
    refused = {"audio": "this model writes only text"}

    messages: list[ChatMessage]
    tools: list[AnyTool] = []
    tool_choice: ToolMode | Annotated[_NamedTool | _AllowedTools, ByType()] = "auto"
    functions: list[Function] = []
    function_call: Literal["auto", "none"] | _Name | None = None
    response_format: Annotated[_JsonFormat | _StructuralTag, ByType()] = _JsonFormat()
    modalities: list[Literal["text", "audio"]] = []
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    seed: Integer | None = None
    logprobs: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    reasoning_effort: Effort | None = None
    # These are SGLang's.
    reasoning: _Thinking | bool = _Thinking()
    thinking: _Thinking | bool = _Thinking()
    min_tokens: Count = 0
    continue_final_message: bool = False
    separate_reasoning: bool = True
    skip_special_tokens: bool = True
    input_ids: list[Integer] | None = None
    return_flat_raw_top_logprobs_b64: bool = True
    return_flat_raw_sampling_mask_b64: bool = True
    includes_usage: bool = False
    """The server's default for `stream_options.include_usage`."""

    def conversation(self) -> Conversation:
        mode, allowed = self._choice()
        thinking, reasoning = (
            _Thinking(enabled=one) if isinstance(one, bool) else one
            for one in (self.thinking, self.reasoning)
        )
        switches = (thinking.switch(), reasoning.switch(), reasons_at(self.reasoning_effort))
        budgets = (self.thinking_budget, thinking.token_budget, thinking.budget_tokens)
        ends_open = bool(self.messages) and self.messages[-1].role == "assistant"
        return Conversation(
            messages=[message.read() for message in self.messages],
            documents=list(map(document_of, self.documents)),
            tools=[own.tool() for own in self._tools()] + [own.tool() for own in self.functions],
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls and not self.functions,
            citations=self.citation_options.mode,
            json_schema=self._schema(),
            reasoning=next((one for one in switches if one is not None), None),
            thinking_budget=next((one for one in budgets if one is not None), None),
            safety_mode=self.safety_mode,
            has_own_grammar=bool(self.regex or self.ebnf or self._structural_tag()),
            continues=self.continue_final_message and ends_open,
            separates_thinking=self.separate_reasoning,
            shows_controls=not self.skip_special_tokens,
            variables=self.chat_template_kwargs,
        )

    def prepare(self, maker: TurnMaker) -> Turn:
        if "audio" in self.modalities:
            raise ValueError("modalities cannot hold audio, because this model writes only text.")
        if self.stream and (self.return_meta_info or self._lists_ids):
            raise ValueError("A stream has no place for return_meta_info or for token ids.")
        if self.return_sampling_mask and not self.return_meta_info:
            raise ValueError("return_sampling_mask needs return_meta_info.")
        if self.input_ids is not None:
            return maker.prepare_raw(self.input_ids, self._schema())
        return super().prepare(maker)

    def settings(self) -> Json:
        limit = self.max_completion_tokens
        own = {
            "max_new_tokens": self.max_tokens if limit is None else limit,
            "min_new_tokens": self.min_tokens,
            "sampling_seed": self.seed,
            "structural_tag": self._structural_tag(),
            "return_logprob": self.logprobs,
            "return_prompt_token_ids": self._lists_ids or self.return_input_ids_in_sglext,
            "return_flat_raw_top_logprobs_b64": (
                self.return_flat_raw_output_top_logprobs and self.return_flat_raw_top_logprobs_b64
            ),
            "return_flat_raw_sampling_mask_b64": (
                self.return_flat_raw_sampling_mask and self.return_flat_raw_sampling_mask_b64
            ),
        }
        return super().settings() | self.fields_from(_ForSglang) | own

    def view(self, turn: Turn, progress: Sequence[Progress]) -> CompletionView:
        usage = self.stream_options.include_usage
        shape = Shape(
            model=self.model or "default",
            request_id=self.rid,
            custom_tools={own.custom.name for own in self._tools() if isinstance(own, CustomTool)},
            has_functions=bool(self.functions) and not self.tools,
            has_logprobs=self.logprobs,
            ends_with_usage=self.includes_usage if usage is None else usage,
            repeats_usage=self.stream_options.continuous_usage_stats,
            hidden_states=self.return_hidden_states,
            extras=self,
        )
        return CompletionView(turn, progress, shape)

    @staticmethod
    def framing(accepted: str) -> Framing:
        return Framing.DATA

    @property
    def _lists_ids(self) -> bool:
        return self.return_prompt_token_ids or self.return_token_ids

    def _tools(self) -> list[AnyTool]:
        return [*self.tools, *(tool for message in self.messages for tool in message.tools)]

    def _choice(self) -> tuple[ToolMode, list[str] | None]:
        match self.function_call or self.tool_choice:
            case _AllowedTools(allowed_tools=allowed):
                return allowed.mode, list(map(_allowed_name, allowed.tools))
            case _NamedTool(function=function, custom=custom):
                if not (named := function or custom):
                    raise ValueError("tool_choice must name a function or a custom tool.")
                return "required", [named.name]
            case _Name(name=name):
                return "required", [name]
            case mode:
                return mode, None

    def _schema(self) -> Json | None:
        wanted = self.response_format
        return wanted.schema_of_answer() if isinstance(wanted, _JsonFormat) else None

    def _structural_tag(self) -> str | None:
        wanted = self.response_format
        return json.dumps(wanted.model_dump()) if isinstance(wanted, _StructuralTag) else None


class TokenizeRequest(ChatRequest):
    """SGLang's request for the tokens of a conversation."""

    idle = {"add_special_tokens": "A prompt always has one BOS."}

    add_generation_prompt: bool = True

    def conversation(self) -> Conversation:
        conversation = super().conversation()
        if self.add_generation_prompt:
            return conversation
        variables = {**conversation.variables, "add_generation_prompt": False}
        return dataclasses.replace(conversation, variables=variables)


def _allowed_name(reference: Mapping[str, Any]) -> Any:
    """The name in an entry of `allowed_tools`, in the form of either API."""
    inner = reference.get("function") or reference.get("custom")
    return (inner if isinstance(inner, dict) else reference).get("name")
