"""Prepares the model's turn: its prompt, its grammar, and how its reply will be read."""

import os
import re
from dataclasses import dataclass
from typing import Any

from sglang_cohere.chat.conversation import Conversation
from sglang_cohere.chat.limits import check_text_length
from sglang_cohere.chat.markers import CHATBOT, CLOSERS, OPENERS, START_THINKING, Generation
from sglang_cohere.chat.prompt.grammar import grammar_for
from sglang_cohere.chat.prompt.template_inputs import messages_for, variables_for, without_tools
from sglang_cohere.chat.prompt.templates import Template, Templates
from sglang_cohere.chat.prompt.tokens import ControlTokenEscaper, PromptTokenizer
from sglang_cohere.chat.reply.events import Citation, Reply
from sglang_cohere.chat.reply.parser import ReplyFormat, ReplyParser
from sglang_cohere.chat.reply.sources import Sources

TRUST_SETTING = "SGLANG_COHERE_TRUST_CONTROL_TOKENS"
_MARKER = re.compile("|".join(map(re.escape, OPENERS + CLOSERS)))


@dataclass(frozen=True)
class Turn:
    conversation: Conversation
    template: Template
    prompt_ids: list[int]
    grammar: dict[str, Any] | None
    reply_format: ReplyFormat
    sources: Sources
    reasons: bool
    """Whether the model reasons in this turn. If not, any thinking is a plan for calls."""
    answer_prompt_ids: list[int] | None
    """What to ask next, if Command R replies that it needs no tool."""

    def parse(self, text: str) -> Reply:
        parser = ReplyParser(self.reply_format)
        return Reply(parser.feed(text) + parser.finish())

    def describe(self, citation: Citation) -> dict[str, Any] | None:
        is_off = self.conversation.citations in ("OFF", "DISABLED")
        return None if is_off else self.sources.describe(citation)


class TurnMaker:
    def __init__(
        self,
        stored_templates: Any,
        tokenizer: Any,
        context_length: int,
        image_tokens: tuple[str, str] | None = None,
    ) -> None:
        """`image_tokens` are the template's placeholder for an image, and the model's token."""
        self._templates = Templates(stored_templates, tokenizer.special_tokens_map)
        self.generation = self._templates.generation
        self.tokenizer = PromptTokenizer(tokenizer)
        self._context_length = context_length
        self._image_tokens = image_tokens

    def prepare(self, conversation: Conversation) -> Turn:
        """Raises ValueError for what this model's templates cannot express."""
        is_old = self.generation == Generation.COMMAND_R
        shown = conversation
        answer_ids = None
        has_results = any(message.role == "tool" for message in conversation.messages)
        offers_tools = bool(conversation.tools) and conversation.tool_choice != "none"
        if is_old and not offers_tools:
            shown = without_tools(conversation)
        elif is_old and conversation.tool_choice == "auto":
            answer_ids = self._prompt(without_tools(conversation))[1]
        template, prompt_ids, tail = self._prompt(shown)
        opened_by = tail[-1] if tail and tail[-1] in OPENERS else None
        can_reason = template.reacts_to("reasoning", False, True)
        reasons = opened_by == START_THINKING or bool(can_reason and conversation.reasoning)
        may_think = not tail and START_THINKING in template.text
        sources = Sources(conversation, has_results and template.numbers_results, is_flat=is_old)
        reply_format = ReplyFormat(
            opened_by,
            frozenset(self.tokenizer.controls),
            has_labels=is_old and bool(shown.tools or shown.documents),
            has_tools=offers_tools,
            has_sources=bool(sources),
            is_json=conversation.json_schema is not None or conversation.has_own_grammar,
            separates_thinking=conversation.separates_thinking,
        )
        grammar = grammar_for(shown, self.generation, opened_by, may_think)
        return Turn(
            conversation, template, prompt_ids, grammar, reply_format, sources, reasons, answer_ids
        )

    def _prompt(self, conversation: Conversation) -> tuple[Template, list[int], list[str]]:
        """The template, the token ids, and the markers in the turn that the model continues."""
        has_calls = any(message.calls for message in conversation.messages)
        template = self._templates.choose(
            bool(conversation.tools) or has_calls, bool(conversation.documents)
        )
        self._check(conversation, template, has_calls)
        escaper = ControlTokenEscaper(os.environ.get(TRUST_SETTING) != "1")
        messages = escaper.escape(messages_for(conversation, template, self.generation))
        variables = escaper.escape(variables_for(conversation, template, self.generation))
        rendered = template.render(messages, conversation.continues, **variables)
        check_text_length(escaper.unescape(rendered), self._context_length)
        if self._image_tokens:
            rendered = rendered.replace(*self._image_tokens)
        tail = _MARKER.findall(rendered.rpartition(CHATBOT)[2]) if CHATBOT in rendered else []
        return template, self.tokenizer.encode(rendered, escaper), tail

    def _check(self, conversation: Conversation, template: Template, has_calls: bool) -> None:
        if conversation.images and not self._image_tokens:
            raise ValueError("This model takes no images.")
        if (conversation.tools or has_calls) and not template.takes_tools:
            raise ValueError("This model's chat template has no place for tools.")
        # Command R's tool prompt has none, and its documents wait for the answer's prompt.
        waits = self.generation == Generation.COMMAND_R and conversation.tools
        if conversation.documents and not template.takes_documents and not waits:
            raise ValueError("This model's chat template has no place for documents.")
        if conversation.documents and all(m.role != "user" for m in conversation.messages):
            raise ValueError("Documents need a user message to belong to.")
