"""A checkpoint's chat templates."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from sglang_cohere.chat.markers import Generation

# This macro searches the whole history for each result's call, and miscounts after documents. We
# number the calls ourselves, so the id that we give is the one to print.
_ID_LOOKUP = re.compile(r"(?<!macro )tool_call_id_to_int\(\s*messages,\s*([\w.]+)\s*\)")


class Template:
    def __init__(self, text: str, special_tokens: Mapping[str, Any]) -> None:
        self.text = _ID_LOOKUP.sub(r"\1", text)
        self._special_tokens = special_tokens

    def render(
        self, messages: list[dict[str, Any]], continues: bool, variables: Mapping[str, Any]
    ) -> str:
        """Renders as transformers does. Raises ValueError where the template refuses."""
        defaults = {"add_generation_prompt": not continues, **self._special_tokens}
        if variables.get("documents") or self.takes_old_tools:
            # These templates loop over the tools whether or not there are any.
            defaults["tools"] = []
        try:
            return render_jinja_template(
                [messages],
                chat_template=self.text,
                continue_final_message=continues,
                **{**defaults, **variables, "raise_exception": _raise_unless_about_order},
            )[0][0]
        except (jinja2.TemplateError, LookupError, RecursionError, TypeError) as error:
            raise ValueError(f"The model's chat template refuses this request: {error}") from error

    @property
    def takes_old_tools(self) -> bool:
        """Whether it knows the description of a tool in Cohere's v1 API, as Command R's do."""
        return "parameter_definitions" in self.text

    @functools.cached_property
    def keys(self) -> list[str]:
        """Every name that it may read from a message."""
        found = re.findall(r"""(?:\.|\[["']|get\(["'])([A-Za-z_]\w*)""", self.text)
        return list(dict.fromkeys(found))


class Templates:
    def __init__(self, stored: str | Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        texts = {"default": stored} if isinstance(stored, str) else stored
        self.text = "".join(texts.values())
        self.generation = Generation.of(self.text)
        self._named = {name: Template(text, special_tokens) for name, text in texts.items()}

    def choose(self, tools: bool, documents: bool) -> Template:
        wanted = ["tool_use"] * tools + ["rag"] * documents + ["default", *self._named]
        return self._named[next(name for name in wanted if name in self._named)]


def _raise_unless_about_order(message: str) -> str:
    """Some templates demand that roles alternate. The format and Cohere's API do not."""
    if "alternate" not in str(message):
        raise jinja2.TemplateError(message)
    return ""
