"""What a template turns out to do. Copies differ, so each trait is found by rendering a sample."""

import enum
import functools
from typing import Any

from sglang_cohere.chat.conversation import Tool
from sglang_cohere.chat.markers import END_THINKING, START_ACTION, START_THINKING, Generation
from sglang_cohere.chat.prompt.templates import Template
from sglang_cohere.chat.prompt.tools import described_tool

EMPTY_PARTS = [{"type": "text", "text": ""}]

_PROBE = "pr0be"
_USER = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "!"}
_SYSTEM = {"role": "system", "content": _PROBE}
_TOOL = Tool("f", 'a "t00l"', {"type": "object", "properties": {}})
_THINKING_KEYS = ("tool_plan", "thinking", "reasoning_content", "reasoning")
_STRUCTURE_KEYS = ("role", "content", "tool_calls", "tool_call_id")


class ResultForm(enum.Enum):
    """How a template wants what a tool has returned."""

    PARTS = "typed parts, which it numbers"
    LIST = "a list of plain values, which it numbers"
    VALUE = "one value, which it prints as JSON"
    TEXT = "one string"

    @property
    def is_numbered(self) -> bool:
        return self in (ResultForm.PARTS, ResultForm.LIST)


class Traits:
    """A template has other branches for tools, documents and reasoning, so each gets its own."""

    def __init__(
        self,
        template: Template,
        generation: Generation,
        tools: bool,
        documents: bool,
        reasoning: bool | None,
    ) -> None:
        self.template = template
        self.generation = generation
        self._variables: dict[str, Any] = {} if reasoning is None else {"reasoning": reasoning}
        if tools:
            self._variables["tools"] = [described_tool(_TOOL, template, generation)]
        if documents:
            self._variables["documents"] = [{"text": "d0cument"}]
        self.reacts_to = functools.cache(self._reacts_to)

    @functools.cached_property
    def takes_tools(self) -> bool:
        text = self.template.text
        return "t00l" in self._sample([_USER]) and (START_ACTION in text or "Action:" in text)

    @functools.cached_property
    def takes_documents(self) -> bool:
        return "d0cument" in self._sample([_USER])

    @functools.cached_property
    def takes_strings(self) -> bool:
        return (
            _PROBE in self._rendered([{"role": "user", "content": _PROBE}]) or not self.takes_parts
        )

    @functools.cached_property
    def takes_parts(self) -> bool:
        rendered = self._rendered([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        return _PROBE in rendered and f"'{_PROBE}'" not in rendered

    @functools.cached_property
    def empty_answer(self) -> Any:
        """The content of an assistant's message that has no text."""
        takes_nothing = self._sample([_USER, {**_ANSWER, "content": ""}, _USER])
        return "" if takes_nothing else EMPTY_PARTS

    @functools.cached_property
    def keeps_first_system(self) -> bool:
        return _PROBE in self._sample([_SYSTEM, _USER])

    @functools.cached_property
    def keeps_later_system(self) -> bool:
        """Whether such a message is printed, and in its place."""
        last = {"role": "user", "content": "l4st"}
        samples = (
            [{**_SYSTEM, "content": "l4st"}, _SYSTEM, _USER],
            [last, _ANSWER, _SYSTEM, _USER],
        )
        return all(_PROBE in self._sample(one).partition("l4st")[2] for one in samples)

    @functools.cached_property
    def shows_calls(self) -> bool:
        rendered = self._after_result({"a": "r3sult"}) or self._after_result("r3sult")
        return "r3sult" in rendered and "n4me" in rendered

    @functools.cached_property
    def plan_key(self) -> str | None:
        """The key from which it prints what came before a call."""
        return self._key_printed_from(self._call(), [*_THINKING_KEYS, "content"])

    @functools.cached_property
    def thinking_key(self) -> str | None:
        """The key from which it prints the thinking before an answer."""
        return self._key_printed_from(_ANSWER, list(_THINKING_KEYS))

    @functools.cached_property
    def result_form(self) -> ResultForm:
        data = {"content": _PROBE}
        printed = f'{{"content": "{_PROBE}"}}'
        if f'"1": {printed}' in self._after_result([{"type": "text", "text": _PROBE}] * 2):
            return ResultForm.PARTS
        if f'"1": {printed}' in self._after_result([data] * 2):
            return ResultForm.LIST
        return ResultForm.VALUE if printed in self._after_result(data) else ResultForm.TEXT

    @functools.cached_property
    def leaves_quotes_bare(self) -> bool:
        return '"a "t00l""' in self._sample([_USER])

    @functools.cached_property
    def misnumbers_results(self) -> bool:
        """Whether documents take the number 0 among the calls, but not among the results."""
        return self._after_result("?").count('"tool_call_id": "1"') == 1

    @functools.cached_property
    def reasons(self) -> bool:
        """Whether the prompt asks for reasoning, by the request's switch or by default."""
        is_on = self._sample([_USER]) == self._sample([_USER], reasoning=True)
        return is_on and self.reacts_to("reasoning", False, True)

    @functools.cached_property
    def closes_thinking(self) -> bool:
        """Whether the prompt ends with an empty thinking, so that the model answers at once."""
        return self._sample([_USER]).endswith(START_THINKING + END_THINKING)

    def _reacts_to(self, name: str, first: Any, second: Any) -> bool:
        return self._sample([_USER], **{name: first}) != self._sample([_USER], **{name: second})

    def _key_printed_from(self, message: dict[str, Any], usual: list[str]) -> str | None:
        others = [key for key in self.template.keys if key not in _STRUCTURE_KEYS]
        for key in usual + others:
            if _PROBE in self._sample([_USER, {**message, key: _PROBE}, _USER]):
                return key
        return None

    def _call(self) -> dict[str, Any]:
        call = {"id": "1", "type": "function", "function": {"name": "n4me", "arguments": {}}}
        return {"role": "assistant", "content": self.empty_answer, "tool_calls": [call]}

    def _after_result(self, content: Any) -> str:
        return self._sample(
            [_USER, self._call(), {"role": "tool", "tool_call_id": "1", "content": content}]
        )

    def _sample(self, messages: list[Any], **variables: Any) -> str:
        if not self.takes_strings:
            messages = list(map(with_parts, messages))
        return self._rendered(messages, **variables)

    def _rendered(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self.template.render(messages, False, self._variables | variables)
        except ValueError:
            return ""


def with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The message for a template that takes no plain string."""
    if message["role"] == "tool" or not isinstance(text := message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}
