"""Earlier responses in memory, for a server that is asked to keep them."""

from collections.abc import Sequence
from typing import NamedTuple

from sglang_cohere.chat.apis.bodies import Json
from sglang_cohere.chat.apis.common import View
from sglang_cohere.chat.apis.openai.responses_items import Item, Reference
from sglang_cohere.chat.apis.openai.responses_replies import ResponseView
from sglang_cohere.chat.apis.openai.responses_request import ResponsesRequest
from sglang_cohere.chat.apis.openai.shared import NotStoredError

MAX_RESPONSES = 4096


class _Stored(NamedTuple):
    input: Sequence[Item]
    view: ResponseView


class ResponseStore:
    def __init__(self) -> None:
        self._stored: dict[str, _Stored] = {}

    def recall(self, asked: ResponsesRequest) -> None:
        """Puts into a request the items that it only names."""
        if asked.background and (asked.stream or not asked.store):
            raise ValueError(
                "background needs a server with --enable-response-store, store on and stream off."
            )
        earlier: list[Item] = []
        if asked.previous_response_id is not None:
            stored = self._find(asked.previous_response_id)
            earlier = [*stored.input, *_as_input(stored.view.whole()["output"])]
        outputs = {}
        if any(isinstance(item, Reference) for item in asked.input):
            responses = (one.view.whole() for one in self._stored.values())
            outputs = {item["id"]: item for response in responses for item in response["output"]}
        for item in asked.input:
            if isinstance(item, Reference) and item.id not in outputs:
                raise _lacking(f"item {item.id}")
            earlier += _as_input([outputs[item.id]]) if isinstance(item, Reference) else [item]
        asked.input = earlier

    def keep(self, asked: ResponsesRequest, view: View) -> None:
        assert isinstance(view, ResponseView)
        if asked.store:
            self._stored[view.id] = _Stored(asked.input, view)
        if len(self._stored) > MAX_RESPONSES:
            del self._stored[next(iter(self._stored))]

    def view_of(self, response_id: str) -> ResponseView:
        return self._find(response_id).view

    def delete(self, response_id: str) -> None:
        del self._stored[response_id]

    def _find(self, response_id: str) -> _Stored:
        if response_id not in self._stored:
            raise _lacking(f"response {response_id}")
        return self._stored[response_id]


def _lacking(name: str) -> NotStoredError:
    return NotStoredError(
        f"This server has not stored the {name:.100}. It stores responses only if it was started "
        "with --enable-response-store."
    )


def _as_input(output: list[Json]) -> list[Item]:
    return ResponsesRequest.model_validate({"input": output}).input
