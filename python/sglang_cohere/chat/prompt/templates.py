"""A checkpoint's chat templates, and what each turns out to do."""

import functools
from collections.abc import Mapping
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from sglang_cohere.chat.markers import START_ACTION, Generation

_USER = {"role": "user", "content": "?"}
_FUNCTION = {
    "name": "f",
    "description": 'a "probe"',
    "parameters": {"type": "object", "properties": {}},
}
_TOOL = {"type": "function", "function": _FUNCTION}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": {}}}],
}


class Template:
    """Checkpoints of one generation differ, so each trait is found by rendering a sample."""

    def __init__(self, text: str, special_tokens: Mapping[str, Any]) -> None:
        self.text = text
        self._special_tokens = special_tokens
        self.reacts_to = functools.cache(self._reacts_to)

    def render(
        self, messages: list[dict[str, Any]], continues: bool = False, **variables: Any
    ) -> str:
        """Renders as transformers does. Raises ValueError where the template refuses."""
        if variables.get("documents"):
            variables.setdefault("tools", [])  # Command 4's template loops over them regardless.
        try:
            return render_jinja_template(
                [messages],
                chat_template=self.text,
                continue_final_message=continues,
                **{"add_generation_prompt": not continues, **self._special_tokens, **variables},
            )[0][0]
        except (jinja2.TemplateError, LookupError, RecursionError, TypeError) as error:
            raise ValueError(f"The model's chat template refuses this request: {error}") from error

    @functools.cached_property
    def takes_tools(self) -> bool:
        shows_them = self.takes_old_tools or "probe" in self._sample([_USER], tools=[_TOOL])
        return shows_them and (START_ACTION in self.text or "Action:" in self.text)

    @property
    def takes_old_tools(self) -> bool:
        """Early Command R copies know only Cohere's v1 description of a tool."""
        return "parameter_definitions" in self.text and "properties" not in self.text

    @functools.cached_property
    def takes_documents(self) -> bool:
        return "probe" in self._sample([_USER], documents=[{"text": "probe"}])

    @functools.cached_property
    def takes_parts(self) -> bool:
        rendered = self._sample([{"role": "user", "content": [{"type": "text", "text": "probe"}]}])
        return "probe" in rendered and "'probe'" not in rendered

    @functools.cached_property
    def numbers_results(self) -> bool:
        """Whether a tool's result may have several parts, each of which can be cited."""
        parts = [{"type": "text", "text": "probe"}] * 2
        return '"1": {"content": "probe"}' in self._after_result(parts)

    @functools.cached_property
    def leaves_quotes_bare(self) -> bool:
        return '"a "probe""' in self._sample([_USER], tools=[_TOOL])

    @functools.cached_property
    def misnumbers_results(self) -> bool:
        """Documents take the number 0 among the calls, but not among the results."""
        return self._after_result("?", documents=[{"a": "b"}]).count('"tool_call_id": "1"') == 1

    def _reacts_to(self, name: str, first: Any, second: Any) -> bool:
        tools = [_TOOL] if self.takes_tools else None
        return (
            len({self._sample([_USER], tools=tools, **{name: value}) for value in (first, second)})
            > 1
        )

    def _after_result(self, content: Any, **variables: Any) -> str:
        result = {"role": "tool", "tool_call_id": "c", "content": content}
        return self._sample([_USER, _CALL, result], tools=[_TOOL], **variables)

    def _sample(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self.render(messages, **variables)
        except ValueError:
            return ""


class Templates:
    def __init__(self, stored: str | Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        texts = {"default": stored} if isinstance(stored, str) else stored
        self.generation = Generation.of("".join(texts.values()))
        self._named = {name: Template(text, special_tokens) for name, text in texts.items()}

    def choose(self, tools: bool, documents: bool) -> Template:
        wanted = ["tool_use"] * tools + ["rag"] * documents + ["default", *self._named]
        return self._named[next(name for name in wanted if name in self._named)]
