"""What the versions of Cohere's API share."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from sglang_cohere.chat.apis.bodies import Json, Strict, sentence_for
from sglang_cohere.chat.apis.common import ApiRequest, Framing, Progress
from sglang_cohere.chat.limits import PromptTooLongError

CitationMode = Annotated[
    Literal["ENABLED", "DISABLED", "FAST", "ACCURATE", "OFF"] | None,
    BeforeValidator(lambda mode: mode.upper() if isinstance(mode, str) else mode),
]
StopSequences = Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=5)]


class ResponseFormat(Strict):
    type: Literal["text", "json_object"]
    json_schema: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("json_schema", "schema")
    )


def schema_of(response_format: ResponseFormat | None) -> dict[str, Any] | None:
    is_json = response_format and response_format.type == "json_object"
    return (response_format.json_schema or {}) if response_format and is_json else None


class CohereRequest(ApiRequest, Strict):
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: StopSequences | None = None
    temperature: float | None = Field(None, ge=0)
    p: float | None = Field(None, gt=0, le=1)
    k: int | None = Field(None, ge=0, le=500)
    seed: int | None = Field(None, ge=0, lt=2**64)
    frequency_penalty: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=0, le=1)

    def settings(self) -> Json:
        """The defaults are the hosted service's."""
        return super().settings() | {
            "max_new_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "temperature": 0.3 if self.temperature is None else self.temperature,
            "top_p": self.p or 0.75,
            "top_k": self.k or -1,
            "sampling_seed": None if self.seed is None else self.seed % 2**63,
            "frequency_penalty": self.frequency_penalty or 0,
            "presence_penalty": self.presence_penalty or 0,
        }

    @staticmethod
    def framing(accepted: str) -> Framing:
        return Framing.LINES

    @staticmethod
    def error(status: int, cause: Exception) -> Json:
        opening = "too many tokens: " if isinstance(cause, PromptTooLongError) else ""
        return {"id": str(uuid.uuid4()), "message": opening + sentence_for(cause)}


def finish_reason(progress: Progress) -> str:
    if progress.ending == "length":
        return "MAX_TOKENS"
    return "STOP_SEQUENCE" if progress.stop_string else "COMPLETE"


def usage_of(progress: Sequence[Progress]) -> Json:
    written = sum(one.written_tokens for one in progress)
    tokens = {"input_tokens": progress[0].prompt_tokens, "output_tokens": written}
    return {"tokens": tokens, "billed_units": tokens, "cached_tokens": progress[0].cached_tokens}


def v1_meta(progress: Sequence[Progress] = ()) -> Json:
    return {"api_version": {"version": "1"}, **(usage_of(progress) if progress else {})}
