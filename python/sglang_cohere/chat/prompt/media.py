"""Gives each image a place that the templates have, and says what the model cannot read."""

import dataclasses
import itertools

from sglang_cohere.chat.conversation import Conversation, Image, Message, Part, Unreadable

_MOVED = "[The image follows these results.]"
_INTRODUCTION = "These images are from the tool results above."


def with_media_placed(conversation: Conversation, sees: bool) -> Conversation:
    """An agent cannot take a part back out of its history, so only other clients get an error."""
    is_agent = bool(conversation.tools) or conversation.has_calls

    def readable(part: Part) -> Part:
        if isinstance(part, Image) and not sees:
            if not is_agent:
                raise ValueError("This model takes no images.")
            return Unreadable("image").note
        if isinstance(part, Unreadable):
            if not is_agent:
                raise ValueError(f"This model cannot read the request's {part.kind}.")
            return part.note
        return part

    messages = []
    for is_result, run in itertools.groupby(conversation.messages, lambda m: m.role == "tool"):
        moved: list[Part] = []
        for message in run:
            parts = list(map(readable, message.parts))
            if is_result:
                # A template prints a result as JSON, which has no place for an image.
                moved += [part for part in parts if isinstance(part, Image)]
                parts = [_MOVED if isinstance(part, Image) else part for part in parts]
            is_text = isinstance(message.content, str)
            messages.append(message if is_text else dataclasses.replace(message, content=parts))
        if moved:
            messages.append(Message("user", [*moved, _INTRODUCTION]))
    return dataclasses.replace(conversation, messages=messages)
