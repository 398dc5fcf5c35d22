"""The loads that are timed."""

import random
from dataclasses import dataclass
from typing import Protocol

Prompts = list[list[int]]


class Engine(Protocol):
    pid: int

    def settings(self) -> str: ...

    def prefill_and_decode(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        """The seconds for the prompts from a cold cache, and for that many greedy steps."""

    def answer_after(self, prefix: list[int], questions: Prompts) -> float:
        """The seconds for one token after each question, all of which follow the prefix."""


PREFILL = "prefill 512"
ONE_STREAM = "decode, 1 stream"
MANY_STREAMS = "decode, 16 streams"
LONG_PREFILL = "prefill 8k"
LONG_DECODE = "decode at 8k"
MMLU = "MMLU"
CELLS = (PREFILL, ONE_STREAM, MANY_STREAMS, LONG_PREFILL, LONG_DECODE, MMLU)
STREAMS = {ONE_STREAM: 1, MANY_STREAMS: 16, LONG_DECODE: 1}
# Room for the longest load.
KV_TOKENS = 8448


@dataclass(frozen=True)
class Load:
    streams: int
    prompt_tokens: int
    prefill_cell: str | None = None
    decode_cell: str | None = None
    shared_tokens: int = 0
    """A prefix that comes before each prompt."""

    def time(self, engine: Engine, vocab_size: int, steps: int, seed: int) -> dict[str, float]:
        """Tokens a second, by cell. A shared prefix counts once."""
        generator = random.Random(f"{self} {seed}")
        tokens = range(3, vocab_size)
        prompts = [generator.choices(tokens, k=self.prompt_tokens) for _ in range(self.streams)]
        if self.shared_tokens:
            prefix = generator.choices(tokens, k=self.shared_tokens)
            prefill = engine.answer_after(prefix, prompts)
            decode = 0.0
        else:
            prefill, decode = engine.prefill_and_decode(prompts, steps if self.decode_cell else 0)
        speeds = {}
        if self.prefill_cell:
            computed = self.shared_tokens + self.streams * self.prompt_tokens
            speeds[self.prefill_cell] = computed / prefill
        if self.decode_cell:
            speeds[self.decode_cell] = self.streams * steps / decode
        return speeds


SHORT_LOADS = (
    Load(streams=1, prompt_tokens=512, prefill_cell=PREFILL),
    Load(streams=1, prompt_tokens=4, decode_cell=ONE_STREAM),
    Load(streams=16, prompt_tokens=4, decode_cell=MANY_STREAMS),
)
LONG_LOADS = (
    Load(streams=1, prompt_tokens=8192, prefill_cell=LONG_PREFILL, decode_cell=LONG_DECODE),
    # About the mean lengths of MMLU's five examples and of its questions.
    Load(streams=16, prompt_tokens=100, prefill_cell=MMLU, shared_tokens=550),
)
