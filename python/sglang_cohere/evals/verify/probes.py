"""Asks a server for logprobs before, at and past its sliding window."""

import dataclasses
import random
from dataclasses import dataclass
from typing import Any, Literal

from sglang_cohere.evals.reference import Images
from sglang_cohere.evals.verify.target import Target

Phase = Literal["prefill", "cached prefix", "decode", "mixed batch", "reused slots", "image"]
_TOP_TOKENS = 5
_STEPS = 16
# A cached prefix ends on a page of any backend.
_PAGE = 64


@dataclass(frozen=True)
class Reading:
    phase: Phase
    position: int
    """The position of the token after which these were the likeliest."""
    logprobs: dict[int, float]


@dataclass(frozen=True)
class Probe:
    tokens: list[int]
    readings: list[Reading]
    images: Images | None = None


def take_probes(target: Target, window: int | None, repeats: int) -> list[Probe]:
    """Each repeat costs transformers three passes over about a window of tokens."""
    edge = window or _PAGE
    length = -(-(edge + max(edge // 8, 2 * _STEPS)) // _PAGE) * _PAGE
    length = min(length, target.longest_prompt - 3 * _STEPS)
    generator = random.Random(0)
    probes = []
    for _ in range(repeats):
        long = target.filler(length + _STEPS, generator)
        short = target.filler(min(max(edge - _STEPS // 2, 2), length), generator)
        # Logprobs from the first token on keep a prompt from the prefix cache.
        probes.append(_ask(target, long[:length], 0, _STEPS))
        probes.append(_ask(target, short, None, 2 * _STEPS))
        probes.append(_ask(target, long, length, 1))
    return [probe for probe in probes if probe.readings]


def take_crowded_probes(target: Target, window: int) -> list[Probe]:
    """For a server with small chunks and a small pool: a mixed batch, then slots that were used."""
    generator = random.Random(1)
    # The long prompt's later chunks run beside the short ones' steps.
    batch = [target.filler(n, generator, first=False) for n in (window, 2 * window, 2 * _PAGE)]
    probes = _ask_as("mixed batch", target, batch)
    for _ in range(target.settings["max_total_num_tokens"] // (2 * _PAGE)):
        target.client.generate(target.filler(2 * _PAGE, generator, first=False), 1)
    return probes + _ask_as("reused slots", target, [target.filler(2 * window, generator)])


def _ask_as(phase: Phase, target: Target, prompts: list[list[int]]) -> list[Probe]:
    replies = _generate(target, prompts, None, _STEPS // 2)
    probes = (_read(ids, reply, None) for ids, reply in zip(prompts, replies, strict=True))
    return [
        Probe(probe.tokens, [dataclasses.replace(one, phase=phase) for one in probe.readings])
        for probe in probes
    ]


def _ask(target: Target, prompt: list[int], first: int | None, steps: int) -> Probe:
    return _read(prompt, _generate(target, prompt, first, steps), first)


def _generate(target: Target, prompt: Any, first: int | None, steps: int) -> Any:
    return target.client.generate(
        prompt,
        steps,
        return_logprob=True,
        top_logprobs_num=_TOP_TOKENS,
        logprob_start_len=-1 if first is None else first,
        **target.fields,
    )


def _read(prompt: list[int], reply: Any, first: int | None) -> Probe:
    info = reply["meta_info"]
    tokens = prompt + [token for _, token, _ in info["output_token_logprobs"]]
    rows: list[Any] = [row for row in info.get("input_top_logprobs") or [] if row]
    rows += info["output_top_logprobs"]
    if first and not info["cached_tokens"]:
        return Probe(tokens, [])
    readings = []
    for position, row in enumerate(rows, len(tokens) - 1 - len(rows)):
        phase: Phase = "cached prefix" if first else "prefill"
        if position >= len(prompt):
            phase = "decode"
        # JSON has null for a logprob that is not finite.
        values = {token: float("nan" if value is None else value) for value, token, _ in row}
        readings.append(Reading(phase, position, values))
    return Probe(tokens[:-1], readings)
