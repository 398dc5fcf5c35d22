"""The messages and files of one chat, in the form of /v2/chat."""

import base64
import mimetypes
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sglang_cohere.evals.client import Client, RequestError
from sglang_cohere.weights.text_files import read_text

Json = dict[str, Any]


class Piece(NamedTuple):
    kind: Literal["thinking", "text", "source", "cut"]
    """A source supports the text just before it. `cut` is the end of the context."""
    text: str = ""


class Session:
    def __init__(self, system: str | None, documents_first: bool) -> None:
        self._system = [{"role": "system", "content": system}] if system else []
        self._documents_first = documents_first
        self._messages: list[Json] = []
        self._documents: dict[str, Json] = {}
        self._attached: dict[str, Json] = {}
        """What goes with the next question. It is dropped if the server refuses that."""

    def attach(self, file: Path) -> None:
        file = file.expanduser()
        kind = mimetypes.guess_type(file)[0] or ""
        if kind.startswith("image/") and "xml" not in kind:
            url = f"data:{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"
            self._attached[str(file)] = {"type": "image_url", "image_url": {"url": url}}
            return
        if kind == "application/pdf" or "\0" in (text := read_text(file)):
            raise ValueError(f"{file} is neither plain text nor an image.")
        data = {"title": file.name, "text": re.sub(r"\r\n?", "\n", text)}
        self._attached[str(file)] = {"id": str(file), "data": data}

    def clear(self) -> None:
        self._messages, self._documents, self._attached = [], {}, {}

    def ask(self, client: Client, question: str) -> Generator[Piece, None, None]:
        """A reply that is stopped stays in the conversation, as far as it came."""
        images = [part for part in self._attached.values() if "image_url" in part]
        documents = self._documents | {
            n: part for n, part in self._attached.items() if "data" in part
        }
        asked = {
            "role": "user",
            "content": [*images, _text("text", question)] if images else question,
        }
        body = {"messages": [*self._system, *self._messages, asked], "stream": True}
        body |= {"documents": list(documents.values()), "documents_first": self._documents_first}
        said = {"thinking": "", "text": ""}
        try:
            with client.lines("/v2/chat", body) as events:
                for piece in (piece for event in events for piece in _pieces(event)):
                    if piece.kind in said:
                        said[piece.kind] += piece.text
                    yield piece
        except RequestError:
            self._attached = {}
            raise
        finally:
            if said["text"]:
                parts = [_text(kind, text) for kind, text in said.items() if text]
                self._messages += [asked, {"role": "assistant", "content": parts}]
                self._documents, self._attached = documents, {}


def _text(kind: str, text: str) -> Json:
    return {"type": kind, kind: text}


def _pieces(event: Json) -> list[Piece]:
    delta = event.get("delta", {})
    if event["type"] == "content-delta":
        return [Piece(*item) for item in delta["message"]["content"].items()]
    if event["type"] == "citation-start":
        citation = delta["message"]["citations"]
        sources = citation["sources"] if citation["type"] == "TEXT_CONTENT" else []
        return [Piece("source", source["id"]) for source in sources]
    if "error" in delta:
        raise RequestError(delta["error"], 500)
    return [Piece("cut")] if delta.get("finish_reason") == "MAX_TOKENS" else []
