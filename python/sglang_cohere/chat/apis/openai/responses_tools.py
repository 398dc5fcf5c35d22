"""The tools of the Responses API, and the flat list that the model sees of them."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from sglang_cohere.chat.apis.bodies import (
    CALLS_DIRECTLY,
    SHOWS_ALL_TOOLS,
    Body,
    ByType,
    Json,
    Other,
    because,
)
from sglang_cohere.chat.apis.openai.shared import custom_tool
from sglang_cohere.chat.conversation import Tool, tool_of

SEARCH = "tool_search"
# The vendor's service runs these, so the model is not offered them.
_HOSTED = (
    r"web_search\w*|file_search|code_interpreter|image_generation|mcp|clock"
    r"|programmatic_tool_calling|video_read"
)


class _Named(Body):
    idle = {
        **because(CALLS_DIRECTLY, "async", "allowed_callers"),
        "defer_loading": SHOWS_ALL_TOOLS,
        "output_schema": "It describes a result to a program, and the model reads the result.",
    }

    name: str
    description: str = ""


class _Function(_Named):
    type: Literal["function"] = "function"
    parameters: Any = None
    strict: bool = False


class _InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class _Custom(_Named):
    type: Literal["custom"]
    format: _InputFormat = _InputFormat()


class _Namespace(_Named):
    type: Literal["namespace"]
    tools: list[Annotated[_Function | _Custom, ByType()]] = []


class _Search(Body):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str = ""
    parameters: Any = None


class _BuiltIn(Other):
    expected = rf"{_HOSTED}|computer\w*|local_shell|shell|apply_patch"


AnyTool = Annotated[_Function | _Custom | _Namespace | _Search | _BuiltIn, ByType()]


class Callee(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self, stated: Iterable[AnyTool]) -> None:
        self.offered: list[Json] = []
        """The stated tools that the model is offered, as a reply lists them."""
        self._tools: dict[str, tuple[Tool, Callee]] = {}
        for tool in stated:
            self.add(tool)

    def add(self, stated: AnyTool) -> None:
        match stated:
            case _BuiltIn(type=kind) if not re.fullmatch(_HOSTED, kind):
                raise ValueError(
                    f"This model does not know the built-in tool {kind}, so send it as a function."
                )
            case _BuiltIn() | _Search(execution="server"):
                return
            case _Search():
                tool = tool_of(SEARCH, stated.description, stated.parameters, strict=False)
                self._put(tool, Callee(SEARCH, SEARCH))
            case _Namespace():
                for place, member in enumerate(stated.tools):
                    self._add_named(member, stated.name, "" if place else stated.description)
            case _:
                self._add_named(stated, None, "")
        self.offered.append(stated.model_dump())

    @property
    def tools(self) -> list[Tool]:
        return [tool for tool, _ in self._tools.values()]

    def callee(self, name: str) -> Callee:
        """A model may leave out the namespace, or call a tool that does not exist."""
        if name in self._tools:
            return self._tools[name][1]
        alike = [callee for _, callee in self._tools.values() if callee.name == name]
        return alike[0] if len(alike) == 1 else Callee("function", name)

    def name_for(self, name: Any, namespace: Any) -> str:
        callee = self.callee(flat_name(str(name), namespace and str(namespace)))
        return flat_name(callee.name, callee.namespace)

    def _add_named(self, stated: _Function | _Custom, namespace: str | None, about: str) -> None:
        name = flat_name(stated.name, namespace)
        description = "\n".join(filter(None, (about, stated.description)))
        if isinstance(stated, _Custom):
            tool = custom_tool(name, description, stated.format.syntax, stated.format.definition)
        else:
            tool = tool_of(name, description, stated.parameters, stated.strict)
        self._put(tool, Callee(stated.type, stated.name, namespace))

    def _put(self, tool: Tool, callee: Callee) -> None:
        if self._tools.get(tool.name, (tool, callee))[1] != callee:
            raise ValueError(f"Two different tools would both have the name {tool.name}.")
        self._tools[tool.name] = tool, callee
