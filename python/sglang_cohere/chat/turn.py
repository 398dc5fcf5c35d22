"""Prepares the model's turn: its prompt, its grammar, and how its reply will be read."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sglang_cohere.chat.conversation import Conversation, Message, with_variables
from sglang_cohere.chat.limits import check_text_length
from sglang_cohere.chat.markers import (
    CHATBOT,
    CLOSERS,
    END_OF_TURN,
    OPENERS,
    START_THINKING,
    Generation,
)
from sglang_cohere.chat.prompt.controls import control_tokens
from sglang_cohere.chat.prompt.fitting import fitted, without_tools
from sglang_cohere.chat.prompt.grammar import grammar_for
from sglang_cohere.chat.prompt.media import with_media_placed
from sglang_cohere.chat.prompt.template_inputs import (
    messages_for,
    reasoning_switch,
    variables_for,
    with_empty_thinking,
    with_system_turns,
)
from sglang_cohere.chat.prompt.templates import Templates
from sglang_cohere.chat.prompt.tokens import ControlTokenEscaper, PromptTokenizer
from sglang_cohere.chat.prompt.traits import Traits
from sglang_cohere.chat.reply.events import Citation, Reply
from sglang_cohere.chat.reply.parser import ReplyFormat, ReplyParser
from sglang_cohere.chat.reply.sources import Sources
from sglang_cohere.settings import TRUST_CONTROL_TOKENS

_MARKER = re.compile("|".join(map(re.escape, OPENERS + CLOSERS)))


@dataclass(frozen=True)
class Turn:
    conversation: Conversation
    prompt_ids: list[int]
    grammar: dict[str, Any] | None
    reply_format: ReplyFormat
    sources: Sources
    reasons: bool
    """Whether the model reasons in this turn. If not, any thinking is a plan for calls."""
    answer_prompt_ids: list[int] | None
    """What to ask next, if Command R replies that it needs no tool."""
    answer_grammar: dict[str, Any] | None = None

    def parse(self, text: str) -> Reply:
        parser = ReplyParser(self.reply_format)
        return Reply(parser.feed(text) + parser.finish())

    def describe(self, citation: Citation) -> dict[str, Any] | None:
        is_off = self.conversation.citations in ("OFF", "DISABLED")
        return None if is_off else self.sources.describe(citation)


class _Prompt(NamedTuple):
    conversation: Conversation
    """As it was fitted to the template."""
    traits: Traits
    token_ids: list[int]
    markers: list[str]
    """Those in the turn that the model continues."""


class TurnMaker:
    def __init__(
        self,
        stored_templates: Any,
        tokenizer: Any,
        context_length: int,
        image_tokens: tuple[str, str] | None = None,
        variables: Mapping[str, Any] | None = None,
        mend_schema: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> None:
        """`image_tokens` are the template's placeholder for an image, and the model's token.

        `variables` are the server's own for the template. `mend_schema` corrects a tool's in place.
        """
        self._variables = variables or {}
        self._mend_schema = mend_schema
        self._templates = Templates(stored_templates, tokenizer.special_tokens_map)
        self._traits = functools.cache(Traits)
        self.generation = self._templates.generation
        controls = control_tokens(tokenizer, self._templates.text, image_tokens or ())
        self.tokenizer = PromptTokenizer(tokenizer, controls)
        self._hidden = frozenset({*controls, END_OF_TURN})
        self._image_tokens = image_tokens
        self._check_length = functools.partial(
            check_text_length,
            context_length=context_length,
            count_tokens=self.tokenizer.count,
        )

    def prepare(self, conversation: Conversation) -> Turn:
        """Raises ValueError for what this model's templates cannot express."""
        conversation = with_variables(conversation, self._variables)
        conversation = with_media_placed(conversation, sees=bool(self._image_tokens))
        for tool in conversation.tools:
            self._mend_schema(tool.parameters)
        is_old = self.generation == Generation.COMMAND_R
        offers_tools = bool(conversation.tools) and conversation.tool_choice != "none"
        shown = without_tools(conversation) if is_old and not offers_tools else conversation
        prompt = self._prompt(shown)
        answer_ids = answer_grammar = None
        if is_old and offers_tools and conversation.tool_choice == "auto":
            answering = without_tools(conversation)
            answer_ids = self._prompt(answering).token_ids
            answer_grammar = grammar_for(answering, self.generation, None, may_think=False)

        traits, markers = prompt.traits, prompt.markers
        opened_by = markers[-1] if markers and markers[-1] in OPENERS else None
        numbers_results = prompt.conversation.has_calls and traits.result_form.is_numbered
        sources = Sources(conversation if is_old else prompt.conversation, numbers_results, is_old)
        is_json = conversation.json_schema is not None or conversation.has_own_grammar
        reply_format = ReplyFormat(
            opened_by,
            frozenset(OPENERS + CLOSERS) if conversation.shows_controls else self._hidden,
            has_labels=is_old and bool(shown.tools or shown.documents),
            has_tools=offers_tools,
            has_sources=bool(sources),
            is_json=is_json,
            separates_thinking=conversation.separates_thinking,
            may_think_unasked=self.generation == Generation.COMMAND_4 and not is_json,
        )
        may_think = not markers and START_THINKING in traits.template.text
        grammar = grammar_for(shown, self.generation, opened_by, may_think)
        reasons = opened_by == START_THINKING or traits.reasons
        return Turn(
            conversation,
            prompt.token_ids,
            grammar,
            reply_format,
            sources,
            reasons,
            answer_ids,
            answer_grammar,
        )

    def prepare_raw(
        self, prompt: str | list[int], json_schema: dict[str, Any] | None = None
    ) -> Turn:
        """A turn whose prompt is given whole, control tokens included."""
        if isinstance(prompt, str):
            self._check_length([prompt])
            prompt = self.tokenizer.encode_raw(prompt)
        conversation = Conversation([Message("user")], json_schema=json_schema)
        reply_format = ReplyFormat(
            controls=self._hidden,
            has_tools=False,
            has_sources=False,
            is_json=json_schema is not None,
            separates_thinking=False,
        )
        grammar = grammar_for(conversation, Generation.OTHER, None, may_think=False)
        sources = Sources(conversation, numbers_results=False, is_flat=False)
        return Turn(conversation, prompt, grammar, reply_format, sources, False, None)

    def abilities(self) -> list[str]:
        """Those of `tools`, `thinking` and `vision` that the model has."""
        with_tools = self._traits(
            self._templates.choose(True, False), self.generation, True, False, None
        )
        asked = self._traits(
            self._templates.choose(False, False), self.generation, False, False, True
        )
        found = {
            "tools": with_tools.takes_tools,
            "thinking": asked.reasons,
            "vision": self._image_tokens,
        }
        return [name for name, is_there in found.items() if is_there]

    def _prompt(self, conversation: Conversation) -> _Prompt:
        has_tools = bool(conversation.tools)
        has_documents = bool(conversation.documents)
        template = self._templates.choose(has_tools or conversation.has_calls, has_documents)
        reasoning = reasoning_switch(conversation)
        traits = self._traits(template, self.generation, has_tools, has_documents, reasoning)
        self._check(conversation, traits)
        conversation = fitted(conversation, traits)
        self._check_length(conversation.texts())

        escaper = new_escaper(self.tokenizer.openers)
        messages = escaper.escape(messages_for(conversation, traits))
        variables = escaper.escape(variables_for(conversation, traits))
        rendered = with_system_turns(template.render(messages, conversation.continues, variables))
        if traits.closes_thinking:
            rendered = with_empty_thinking(rendered)
        if self._image_tokens:
            rendered = rendered.replace(*self._image_tokens)
        markers = _MARKER.findall(rendered.rpartition(CHATBOT)[2]) if CHATBOT in rendered else []
        return _Prompt(conversation, traits, self.tokenizer.encode(rendered, escaper), markers)

    def _check(self, conversation: Conversation, traits: Traits) -> None:
        if conversation.tools and not traits.takes_tools:
            raise ValueError(
                "This model's chat template has no place for tools in Cohere's format. If it "
                "writes calls in another format, start the server with --tool-call-parser."
            )
        is_old = self.generation == Generation.COMMAND_R
        if conversation.documents_first and conversation.documents and is_old:
            raise ValueError(
                "documents_first cannot be used, because Command R's format puts the documents "
                "after all messages."
            )
        mode = {"STRICT": "STRICT", "OFF": "NONE"}.get(conversation.safety_mode or "")
        if mode and not traits.reacts_to("safety_mode", "CONTEXTUAL", mode):
            raise ValueError(
                f"This model's chat template has no safety_mode {conversation.safety_mode}."
            )


def new_escaper(openers: Iterable[str]) -> ControlTokenEscaper:
    return ControlTokenEscaper(() if TRUST_CONTROL_TOKENS.is_on() else openers)
