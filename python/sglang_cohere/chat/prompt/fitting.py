"""Rewrites a conversation so that a given template loses nothing of it."""

import dataclasses
import json
from collections.abc import Iterator, Sequence

from sglang_cohere.chat.conversation import Conversation, Document, Message
from sglang_cohere.chat.prompt.traits import Traits
from sglang_cohere.chat.reply.sources import calls_answered, results_of

_BEFORE_DOCUMENTS = "Read these documents. My question follows them."


def fitted(conversation: Conversation, traits: Traits) -> Conversation:
    """What the template has no place for becomes text, in Command R's way of writing it."""
    messages = [
        part for message in _with_merged_results(conversation) for part in _shown(message, traits)
    ]
    documents = conversation.documents
    place = len(messages) - conversation.continues
    if documents and conversation.documents_first:
        place = next((n for n, m in enumerate(messages) if m.role != "system"), place)
        messages[place:place] = [Message("user", _BEFORE_DOCUMENTS)] * traits.takes_documents
    # A template that takes documents puts them after the first message of the user's.
    if documents and not (traits.takes_documents and any(m.role == "user" for m in messages)):
        messages.insert(place, _results_turn(_listed(documents)))
        documents = ()
    return dataclasses.replace(conversation, messages=messages, documents=documents)


def without_tools(conversation: Conversation) -> Conversation:
    """Command R answers from a prompt of its own, in which tool results are documents."""
    results = [r for m in conversation.messages if m.role == "tool" for r in results_of(m)]
    said = [
        Message(m.role, m.content) if m.calls else m
        for m in conversation.messages
        if m.role != "tool" and (m.text or not m.calls)
    ]
    return dataclasses.replace(
        conversation,
        messages=said or [Message("user")],
        documents=[*conversation.documents, *results],
        tools=(),
        tool_choice="auto",
    )


def _with_merged_results(conversation: Conversation) -> list[Message]:
    """Templates print one message for each call, and may skip a second one."""
    answered = calls_answered(conversation)
    places: dict[int, list[int]] = {}
    for place, number in answered.items():
        places.setdefault(number, []).append(place)
    messages = []
    for place, message in enumerate(conversation.messages):
        own = places[answered[place]] if place in answered else [place]
        if len(own) == 1:
            messages.append(message)
        elif place == own[0]:
            parts = [part for other in own for part in conversation.messages[other].parts]
            messages.append(dataclasses.replace(message, content=parts))
    return messages


def _shown(message: Message, traits: Traits) -> Iterator[Message]:
    if message.role == "tool" and not traits.shows_calls:
        yield _results_turn(result_text(message))
    elif message.calls and not traits.shows_calls:
        calls = [{"tool_name": call.name, "parameters": call.arguments} for call in message.calls]
        action = f"Action: ```json\n{json.dumps(calls, indent=4, ensure_ascii=False)}\n```"
        yield Message(
            "assistant", "\n".join(filter(None, (message.thinking, message.text, action)))
        )
    elif message.calls and not traits.plan_key:
        # Its thinking is left out on purpose, as when reasoning is off. What it said is not.
        if message.text:
            yield Message("assistant", message.text)
        yield Message("assistant", calls=message.calls)
    elif message.thinking and not message.calls and not traits.thinking_key:
        yield dataclasses.replace(message, thinking=None)
    else:
        yield message


def result_text(message: Message) -> str:
    if all(isinstance(part, str) for part in message.parts):
        return message.text
    return json.dumps([result.data for result in results_of(message)], ensure_ascii=False)


def _results_turn(text: str) -> Message:
    return Message("system", f"<results>\n{text}\n</results>")


def _listed(documents: Sequence[Document]) -> str:
    def lines(document: Document) -> Iterator[str]:
        for key, value in document.data.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{key}: {text}"

    numbered = ("\n".join([f"Document: {n}", *lines(one)]) for n, one in enumerate(documents))
    return "\n\n".join(numbered)
