"""Reads a request so that each field is honoured, declared to change nothing, or refused."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import core_schema, from_json

from sglang_cohere.chat.limits import LONE_SURROGATE

Json = dict[str, Any]

CACHES_ALWAYS = "Every prompt is cached for as long as there is room."
FOR_THE_SERVICE = "It concerns the accounts, records or machines of the vendor's service."
CALLS_DIRECTLY = "The model calls each tool itself, and waits for the result."
NEVER_CUT = "A prompt is never cut, and one that is too long is refused."
SHOWS_ALL_TOOLS = "The model always sees all tools."

_MAX_MESSAGE_LENGTH = 300


def because(reason: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, reason)


class Body(BaseModel):
    """An object in a request. Its declared fields are honoured, and null stands for the default.

    An agent cannot edit its requests, so a field that no API defines is skipped.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    idle: ClassVar[Mapping[str, str]] = {}
    """The fields that change nothing. A class also has those of its bases."""
    refused: ClassVar[Mapping[str, str]] = {}
    """The fields that get an error, unless they are empty."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        bases = [base for base in reversed(cls.__mro__) if issubclass(base, Body)]
        cls.idle = {name: why for base in bases for name, why in base.idle.items()}
        cls.refused = {name: why for base in bases for name, why in base.refused.items()}

    @model_validator(mode="before")
    @classmethod
    def keep_honoured_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, reason in cls.refused.items():
            if fields.get(name):
                raise ValueError(f"{name} cannot be used, because {reason}.")
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.idle and name not in cls.refused
        }


class Strict(Body):
    """A field that is not listed is refused, as Cohere's service does."""

    model_config = ConfigDict(extra="forbid")


class Other(Body):
    """In a union, this takes every type that has no class of its own."""

    type: str
    expected: ClassVar[str]
    """A pattern for those of the vendor's types that are meant to arrive here."""


class ByType:
    """Marks a union of bodies that their `type` tells apart. One may have a default for it."""

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> Any:
        tags: dict[str | None, str] = {}
        choices = {}
        fallback = None
        for body in get_args(union):
            tag = f"<{body.__name__}>"
            choices[tag] = handler.generate_schema(body)
            field = body.model_fields["type"]
            tags |= dict.fromkeys(get_args(field.annotation), tag)
            if not field.is_required():
                tags[None] = tag
            if issubclass(body, Other):
                fallback = tag

        def choose(value: Any) -> str | None:
            kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", "")
            return tags.get(kind, fallback) if isinstance(kind, str | None) else None

        kinds = ", ".join(filter(None, tags))
        return core_schema.tagged_union_schema(
            choices,
            choose,
            custom_error_type="unknown_type",
            custom_error_message=f"It must be an object whose type is one of {kinds}",
        )


def fields_of(body: bytes) -> Json:
    try:
        fields = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        is_surrogate = re.search("surrogate|hex escape", str(error))
        raise ValueError(
            LONE_SURROGATE if is_surrogate else f"The body is not JSON: {error}."
        ) from None
    if not isinstance(fields, dict):
        raise ValueError("The body must be a JSON object.")
    return fields


def sentence_for(error: Exception) -> str:
    """A union fails once for each of its members. The one that got furthest was meant."""
    if not isinstance(error, ValidationError):
        return str(error)
    problems = error.errors(include_input=False, include_url=False)
    problem = max(problems, key=lambda one: (one["type"] == "value_error", len(one["loc"])))
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])[:_MAX_MESSAGE_LENGTH]
    steps = (str(step) for step in problem["loc"] if step not in ("str", "int", "float", "bool"))
    place = ".".join(step for step in steps if re.fullmatch(r"\w+", step))
    return f"invalid request: {place}: {problem['msg']}"[:_MAX_MESSAGE_LENGTH]
