"""Reads the messages of Anthropic's API into our own."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from sglang_cohere.chat.apis.anthropic.blocks import (
    AnyBlock,
    AnyTool,
    BlockSource,
    CallBlock,
    Citing,
    CompactionBlock,
    Content,
    DocumentBlock,
    ImageBlock,
    ResultBlock,
    Said,
    SearchResult,
    TextBlock,
    ThinkingBlock,
    ToolChange,
    ToolReference,
    UnreadableBlock,
)
from sglang_cohere.chat.apis.bodies import (
    Json,
)
from sglang_cohere.chat.apis.sealing import unsealed
from sglang_cohere.chat.conversation import (
    Document,
    Image,
    Message,
    Part,
    Unreadable,
    past_call,
)

# Claude Code's first system block. It changes with each request, which would defeat the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Transcript:
    """The messages of a request, with the documents and tools that they bring."""

    def __init__(self, system: str | Sequence[TextBlock], said: Iterable[Said]) -> None:
        self.messages: list[Message] = []
        self.documents: list[Document] = []
        self.tools: list[AnyTool] = []
        self.locations: dict[str, Json] = {}
        """For each document that may be cited, by its id, the citation of its whole text."""
        self._counts = {"document": 0, "search_result": 0}
        texts = [system] if isinstance(system, str) else [block.text for block in system]
        if rules := "\n\n".join(filter(None, (_BILLING_HEADER.sub("", text) for text in texts))):
            self.messages.append(Message("system", rules))
        for message in said:
            content = message.content
            self._read(
                message.role, [TextBlock(text=content)] if isinstance(content, str) else content
            )

    @property
    def has_sources(self) -> bool:
        return any(self._counts.values())

    def _read(self, role: Any, blocks: Sequence[AnyBlock]) -> None:
        parts: list[Part] = []
        thoughts = []
        calls = []
        for block in blocks:
            match block:
                case ThinkingBlock():
                    thoughts.append(block.thinking or unsealed(block.signature or block.data) or "")
                case CallBlock():
                    calls.append(past_call(block.id, block.name, block.input))
                case ResultBlock():
                    self.messages.append(self._result(block))
                case CompactionBlock():
                    parts.append(block.content)
                case ToolChange(tool=tool):
                    self.tools += [tool.definition] if tool.definition else []
                    change = "now" if block.type == "tool_addition" else "no longer"
                    parts += [f"The tool {tool.name} is {change} available."] if tool.name else []
                case UnreadableBlock() if role == "assistant":
                    parts.append(Unreadable(f"{block.type} block").note)
                case _:
                    parts += self._parts(block)
        self.documents += [part for part in parts if isinstance(part, Document)]
        shown = [part for part in parts if not isinstance(part, Document)]
        if role == "assistant":
            # Citations cut one text into blocks.
            text = "".join(part for part in shown if isinstance(part, str))
            others = [part for part in shown if not isinstance(part, str)]
            content = [text, *others] if others else text
            self.messages.append(Message(role, content, "".join(thoughts), calls))
        elif calls:
            raise ValueError("Only the assistant's messages can hold a tool_use block.")
        elif parts or not blocks:
            self.messages.append(Message(role, _paragraphs(shown)))

    def _result(self, block: ResultBlock) -> Message:
        content: Any = block.content
        if not isinstance(content, str):
            content = [part for inner in content for part in self._parts(inner)]
        message = Message("tool", content, call_id=block.tool_use_id)
        if not block.is_error and block.status != "failed":
            return message
        # Every template prints `"is_error": null`, so the result itself must say it.
        others = [part for part in message.parts if not isinstance(part, str)]
        failure = Document(None, {"error": message.text or "The call failed."})
        return Message("tool", [failure, *others], call_id=block.tool_use_id)

    def _parts(self, block: Content) -> list[Part]:
        match block:
            case TextBlock():
                return [block.text]
            case ToolReference():
                return [f"The tool {block.tool_name} is now available."]
            case ImageBlock(source=source) if source.type == "base64":
                return [Image(f"data:{source.media_type};base64,{source.data}")]
            case ImageBlock(source=source):
                return [Image(source.url) if source.url else Unreadable("image that has no data")]
            case DocumentBlock():
                return self._document(block)
            case SearchResult():
                text = "\n".join(one.text for one in block.content)
                index = self._next_index("search_result")
                place = {"type": "search_result_location", "search_result_index": index}
                place |= {"source": block.source, "title": block.title, **_blocks(block.content)}
                fields = {"title": block.title, "source": block.source, "text": text}
                return [self._cited(f"search_result:{index}", fields, place, block.citations)]
        return [Unreadable(f"{block.type} block")]

    def _document(self, block: DocumentBlock) -> list[Part]:
        index, source = self._next_index("document"), block.source
        place: Json = {"document_index": index, "document_title": block.title}
        if isinstance(source, BlockSource):
            inner = source.content
            inner = [TextBlock(text=inner)] if isinstance(inner, str) else inner
            parts = [part for one in inner for part in self._parts(one)]
            place |= {"type": "content_block_location", **_blocks(inner)}
        elif source.type == "text":
            parts = [source.data]
            place |= {"type": "char_location", "start_char_index": 0}
            place |= {"end_char_index": len(source.data)}
        else:
            return [Unreadable("PDF or stored file")]
        text = Message("user", parts).text
        fields = {"title": block.title, "context": block.context, "text": text}
        document = self._cited(f"document:{index}", fields, place, block.citations)
        return [document, *(part for part in parts if not isinstance(part, str))]

    def _next_index(self, kind: str) -> int:
        self._counts[kind] += 1
        return self._counts[kind] - 1

    def _cited(self, own_id: str, fields: Json, place: Json, citing: Citing) -> Document:
        if citing.enabled:
            self.locations[own_id] = place | {"cited_text": fields["text"]}
        return Document(own_id, {name: text for name, text in fields.items() if text is not None})


def _blocks(blocks: Sequence[Any]) -> Json:
    return {"start_block_index": 0, "end_block_index": len(blocks)}


def _paragraphs(parts: Sequence[Part]) -> list[Part]:
    """Templates print one text straight after another."""
    spaced: list[Part] = []
    for part in parts:
        follows_text = isinstance(part, str) and spaced and isinstance(spaced[-1], str)
        spaced.append(f"\n{part}" if follows_text else part)
    return spaced
