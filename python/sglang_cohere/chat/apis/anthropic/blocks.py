"""The tools, messages and content blocks of Anthropic's API."""

import json
import re
from typing import Annotated, Any, Literal

from sglang_cohere.chat.apis.bodies import (
    CACHES_ALWAYS,
    CALLS_DIRECTLY,
    SHOWS_ALL_TOOLS,
    Body,
    ByType,
    Other,
)
from sglang_cohere.chat.conversation import (
    Tool,
    tool_of,
)

# The vendor's service runs these, so the model is not offered them.
_HOSTED = r"(web_search|web_fetch|code_execution|tool_search_tool|advisor|mcp_toolset|wait)\w*"
_FOR_TOOLSETS = "It belongs to a built-in set of tools, and the model is offered none."


class _Block(Body):
    idle = {"cache_control": CACHES_ALWAYS}


class _Function(_Block):
    idle = {
        "allowed_callers": CALLS_DIRECTLY,
        "defer_loading": SHOWS_ALL_TOOLS,
        "eager_input_streaming": "Arguments are always streamed as they are written.",
    }

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Any = None
    input_examples: list[Any] = []
    strict: bool = False

    def tool(self) -> Tool:
        examples = (f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        description = "\n".join([self.description, *examples])
        return tool_of(self.name, description, self.input_schema, self.strict)


class _BuiltIn(Other):
    expected = rf"{_HOSTED}|(bash|text_editor|memory|computer|browser)_\w+"

    def tool(self) -> None:
        if not re.fullmatch(_HOSTED, self.type):
            raise ValueError(
                f"This model does not know the built-in tool {self.type}, so send it with a name "
                "and an input_schema."
            )


AnyTool = Annotated[_Function | _BuiltIn, ByType()]


class TextBlock(_Block):
    idle = {"citations": "They describe an earlier reply."}

    type: Literal["text"] = "text"
    text: str


class _Source(Body):
    idle = {"file_id": "No files are stored, so such a source cannot be read."}

    type: Literal["base64", "url", "file", "text"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class ImageBlock(_Block):
    idle = {"transformations": "An image is always scaled to fit."}

    type: Literal["image"]
    source: _Source


class BlockSource(Body):
    type: Literal["content"]
    content: str | list[Annotated[TextBlock | ImageBlock, ByType()]]


class Citing(Body):
    enabled: bool = True


class DocumentBlock(_Block):
    type: Literal["document"]
    source: Annotated[_Source | BlockSource, ByType()]
    title: str | None = None
    context: str | None = None
    citations: Citing = Citing()


class SearchResult(_Block):
    type: Literal["search_result"]
    source: str
    title: str | None = None
    content: list[TextBlock]
    citations: Citing = Citing()


class ToolReference(_Block):
    type: Literal["tool_reference"]
    tool_name: str


class UnreadableBlock(Other):
    """Mostly what a built-in tool did while another server held the conversation."""

    expected = r"\w+_tool_(use|result)|container_upload|browser_state|mcp_tool_listing|fallback"


Content = TextBlock | ImageBlock | DocumentBlock | SearchResult | ToolReference | UnreadableBlock


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""
    data: str = ""


class CallBlock(_Block):
    idle = {"caller": CALLS_DIRECTLY, "toolset_name": _FOR_TOOLSETS}

    type: Literal["tool_use"]
    id: str | None = None
    name: str
    input: Any = None


class ResultBlock(_Block):
    idle = {"toolset_name": _FOR_TOOLSETS}

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Content, ByType()]] = ""
    is_error: bool = False
    status: str | None = None


class CompactionBlock(_Block):
    idle = dict.fromkeys(
        ("encrypted_content", "signature", "tool_changes"), "Only the vendor's service reads it."
    )

    type: Literal["compaction"]
    content: str = ""


class _ChangedTool(Body):
    idle = {"server_name": _FOR_TOOLSETS}

    type: str
    name: str | None = None
    definition: AnyTool | None = None


class ToolChange(_Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool


AnyBlock = Annotated[
    Content | ThinkingBlock | CallBlock | ResultBlock | CompactionBlock | ToolChange, ByType()
]


class Said(Body):
    idle = {
        "clear_at": "The message stays, so that the prompt stays in the cache.",
        "output_config": "Cohere's models have no levels of effort.",
    }

    role: Literal["user", "assistant", "system"]
    content: str | list[AnyBlock] = ""
