"""What an API must offer, so that one piece of code can answer all of them."""

import abc
import enum
import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from sglang_cohere.chat.apis.bodies import Body, Json
from sglang_cohere.chat.conversation import Conversation
from sglang_cohere.chat.reply.events import Event
from sglang_cohere.chat.turn import Turn, TurnMaker

Integer = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class Logprob(NamedTuple):
    value: float
    token_id: int
    text: str
    raw: bytes
    """A token may hold part of a character, which its text cannot show."""
    top: Sequence["Logprob"] = ()

    def entry(self) -> Json:
        """As OpenAI and Ollama give it."""
        return self._own() | {"top_logprobs": [other._own() for other in self.top]}

    def _own(self) -> Json:
        # JSON has no infinity, which a masked token gets. OpenAI writes this for it.
        return {"token": self.text, "logprob": max(self.value, -9999.0), "bytes": list(self.raw)}


@dataclass
class Progress:
    """How far one reply has come."""

    prompt_tokens: int
    cached_tokens: int = 0
    written_tokens: int = 0
    thinking_tokens: int = 0
    ending: str | None = None
    """stop, length or abort."""
    matched: str | int | None = None
    """The stop string or the token that ended it."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """SGLang's `meta_info`."""
    prompt_ids: Sequence[int] = ()
    output_ids: Sequence[int] = ()

    @property
    def stop_string(self) -> str | None:
        return self.matched if isinstance(self.matched, str) else None


class View(abc.ABC):
    """Takes a turn's events as they come, gives the stream's, and can give the whole at the end."""

    shows_aborts: ClassVar[bool] = False
    """Whether the API can end a reply that the operator has aborted. If not, that is an error."""

    def __init__(self, turn: Turn, progress: Sequence[Progress]) -> None:
        self.id = str(uuid.uuid4())
        self.turn = turn
        self.progress = progress

    def start(self) -> list[Json]:
        return []

    @abc.abstractmethod
    def keep_alive(self) -> Json:
        """An event that says nothing. Some clients take a comment for silence."""

    @abc.abstractmethod
    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        """`index` is the number of the reply, where a request asks for several."""

    @abc.abstractmethod
    def end(self) -> list[Json]: ...

    @abc.abstractmethod
    def fail(self, status: int, message: str) -> list[Json]:
        """The end of a stream that cannot go on."""

    @abc.abstractmethod
    def whole(self) -> Json: ...


class Framing(enum.Enum):
    """How a stream is written: its media type, whether events are named, and its last line."""

    LINES = ("application/x-ndjson", False, "")
    DATA = ("text/event-stream", False, "data: [DONE]\n\n")
    EVENTS = ("text/event-stream", True, "")
    EVENTS_AND_DONE = ("text/event-stream", True, "data: [DONE]\n\n")

    def __init__(self, media_type: str, is_named: bool, closing: str) -> None:
        self.media_type = media_type
        self.closing = closing
        self._is_named = is_named

    def line(self, event: Json) -> str:
        if self is Framing.LINES:
            return json.dumps(event) + "\n"
        name = event["type"] if self._is_named else event.pop("event", None)
        return (f"event: {name}\n" if name else "") + f"data: {json.dumps(event)}\n\n"


class _ForSglang(Body):
    """These fields are part of no API. Each goes to SGLang under its own name."""

    custom_logit_processor: str | None = None
    custom_params: dict[str, Any] | None = None
    cache_salt: str | None = None
    extra_key: str | None = None
    # SGLang's router adds these, to pair a prefill server with a decode server.
    bootstrap_host: str | None = None
    bootstrap_port: int | None = Field(None, ge=0, lt=2**16)
    bootstrap_room: int | None = Field(None, ge=0, lt=2**64)
    routed_dp_rank: Count | None = None
    disagg_prefill_dp_rank: Count | None = None


class ApiRequest(_ForSglang, abc.ABC):
    model: str | None = None
    stream: bool = False
    documents_first: bool = False

    @abc.abstractmethod
    def conversation(self) -> Conversation: ...

    def prepare(self, maker: TurnMaker) -> Turn:
        """Raises ValueError for what this model cannot honour."""
        return maker.prepare(replace(self.conversation(), documents_first=self.documents_first))

    def settings(self) -> Json:
        """SGLang's sampling parameters, and fields of its request. None leaves the default."""
        return self.fields_from(_ForSglang)

    @abc.abstractmethod
    def view(self, turn: Turn, progress: Sequence[Progress]) -> View: ...

    @staticmethod
    @abc.abstractmethod
    def framing(accepted: str) -> Framing:
        """`accepted` is the request's Accept header."""

    @staticmethod
    @abc.abstractmethod
    def error(status: int, cause: Exception) -> Json:
        """The body of a refusal."""

    def immediate_reply(self) -> Json | None:
        """The answer to a request that needs no generation."""
        return None

    def fields_from(self, base: type[Body]) -> Json:
        return {name: getattr(self, name) for name in base.model_fields}
