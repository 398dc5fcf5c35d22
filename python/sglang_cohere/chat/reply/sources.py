"""What a reply may cite, under the numbers that the prompt gives it."""

from typing import Any

from sglang_cohere.chat.conversation import Conversation, Document, Message
from sglang_cohere.chat.reply.events import Citation


def calls_answered(conversation: Conversation) -> dict[int, int]:
    """For each tool message, by its place, the number of its call among all calls.

    Clients reuse ids from turn to turn, so the latest call with the id counts.
    """
    numbers: dict[str | None, list[int]] = {}
    answered = {}
    count = 0
    for place, message in enumerate(conversation.messages):
        for call in message.calls:
            numbers[call.id] = []
        for call in message.calls:
            numbers[call.id].append(count)
            count += 1
        if message.role == "tool":
            if not (waiting := numbers.get(message.call_id)):
                raise ValueError(f"No earlier call has the tool_call_id {message.call_id!r}.")
            answered[place] = waiting.pop(0) if len(waiting) > 1 else waiting[0]
    return answered


def call_numbers(conversation: Conversation) -> list[int]:
    """The number that the prompt gives each call. Documents take one, after the first question."""
    numbers: list[int] = []
    skipped = 0
    for message in conversation.messages:
        skipped |= message.role == "user" and bool(conversation.documents)
        numbers += range(len(numbers) + skipped, len(numbers) + skipped + len(message.calls))
    return numbers


def results_of(message: Message) -> list[Document]:
    texts = (part for part in message.parts if isinstance(part, str | Document))
    return [Document(None, {"content": p}) if isinstance(p, str) else p for p in texts]


class Sources:
    def __init__(self, conversation: Conversation, numbers_results: bool, is_flat: bool) -> None:
        """Command R's sources are flat: one list of the documents and then the results."""
        documents = [
            {
                "type": "document",
                "id": document.id or f"doc:{index}",
                "document": document.data | (document.hidden or {}),
            }
            for index, document in enumerate(conversation.documents)
        ]
        calls: dict[int, list[dict[str, Any]]] = {0: documents} if documents else {}
        numbers = call_numbers(conversation)
        for place, number in calls_answered(conversation).items():
            message = conversation.messages[place]
            results = results_of(message)
            if len(results) > 1 and not numbers_results and not is_flat:
                results = [Document(None, {"content": [result.data for result in results]})]
            calls.setdefault(0 if is_flat else numbers[number], []).extend(
                {"type": "tool", "id": r.id or f"{message.call_id}:{index}", "tool_output": r.data}
                for index, r in enumerate(results)
            )
        self._known = {(call, n): s for call, own in calls.items() for n, s in enumerate(own)}

    def __bool__(self) -> bool:
        return bool(self._known)

    def describe(self, citation: Citation) -> dict[str, Any] | None:
        """A citation as the APIs give it, or None if the model named no source that exists."""
        sources = [
            self._known[key] for key in dict.fromkeys(citation.sources) if key in self._known
        ]
        span = {"start": citation.start, "end": citation.end, "text": citation.text}
        return {**span, "sources": sources} if sources else None
