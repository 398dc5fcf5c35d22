"""What an API must offer, so that one piece of code can answer all of them."""

import abc
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from sglang_cohere.chat.reply.events import Event
from sglang_cohere.chat.turn import Turn, TurnMaker

Json = dict[str, Any]
# SGLang's `meta_info` of each reply, which has its finish reason and its token counts.
Infos = Sequence[Mapping[str, Any]]


class Logprob(NamedTuple):
    value: float
    token_id: int
    text: str


class Strict(BaseModel):
    """A field that is not listed is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class View(abc.ABC):
    """Takes a turn's events as they come, gives the stream's, and can give the whole at the end."""

    def __init__(self, turn: Turn) -> None:
        self.id = str(uuid.uuid4())
        self.turn = turn

    def start(self) -> list[Json]:
        return []

    @abc.abstractmethod
    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        """`index` is the number of the reply, where a request asks for several."""

    @abc.abstractmethod
    def end(self, infos: Infos) -> list[Json]: ...

    @abc.abstractmethod
    def fail(self, error: str) -> list[Json]:
        """The end of a stream that cannot go on."""

    @abc.abstractmethod
    def whole(self, infos: Infos) -> Json: ...


class ApiRequest(Strict, abc.ABC):
    model: str | None = None
    stream: bool | None = None
    # These two fields are SGLang's, and not part of any of the APIs.
    custom_logit_processor: str | None = None
    custom_params: dict[str, Any] | None = None

    @abc.abstractmethod
    def prepare(self, maker: TurnMaker) -> Turn:
        """Raises ValueError for what this model cannot honour."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """The fields of SGLang's chat request."""

    @abc.abstractmethod
    def view(self, turn: Turn) -> View: ...

    def immediate_reply(self) -> Json | None:
        """The answer to a request that needs no generation."""
        return None
