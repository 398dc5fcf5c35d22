"""What the versions of Cohere's API share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from sglang_cohere.chat.apis.common import ApiRequest, Infos, Json, Strict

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


class CohereRequest(ApiRequest):
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: StopSequences | None = None
    temperature: float | None = Field(None, ge=0)
    p: float | None = Field(None, gt=0, le=1)
    k: int | None = Field(None, ge=0, le=500)
    seed: int | None = Field(None, ge=0, lt=2**64)
    frequency_penalty: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=0, le=1)

    def settings(self) -> dict[str, Any]:
        """The defaults are the hosted service's."""
        return {
            "max_completion_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "temperature": 0.3 if self.temperature is None else self.temperature,
            "top_p": self.p or 0.75,
            "top_k": self.k or -1,
            "seed": None if self.seed is None else self.seed % 2**63,
            "frequency_penalty": self.frequency_penalty or 0,
            "presence_penalty": self.presence_penalty or 0,
        }


def finish_reason(info: Mapping[str, Any]) -> str:
    ending = info["finish_reason"]
    if ending["type"] == "length":
        return "MAX_TOKENS"
    return "STOP_SEQUENCE" if isinstance(ending.get("matched"), str) else "COMPLETE"


def usage_of(infos: Infos) -> Json:
    written = sum(info["completion_tokens"] for info in infos)
    tokens = {"input_tokens": infos[0]["prompt_tokens"], "output_tokens": written}
    cached = infos[0].get("cached_tokens", 0)
    return {"tokens": tokens, "billed_units": tokens, "cached_tokens": cached}


def v1_meta(infos: Infos = ()) -> Json:
    return {"api_version": {"version": "1"}, **(usage_of(infos) if infos else {})}
