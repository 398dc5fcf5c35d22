"""Refuses grammars that would take too long to compile, since nothing can stop a compile."""

import asyncio
import contextlib
import functools
import itertools
import json
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from sglang_cohere.host.http.app import has_clients
from sglang_cohere.host.http.checks.batch import listed
from sglang_cohere.host.http.checks.sampling import GRAMMARS
from sglang_cohere.host.http.limits import (
    MAX_GRAMMAR_CHARACTERS,
    MAX_GRAMMAR_NESTING,
    MAX_GRAMMAR_STEPS,
)

_STEPS_A_RULE = 100
_REFERENCE_PAIRS_A_STEP = 8
# XGrammar ignores a larger multipleOf.
_MAX_DIVISOR = 1024
# Parentheses, and the escapes and classes in which they open nothing.
_MARKS = re.compile(r"\\.|\[(?:[^\]\\]++|\\.)*+\]?|[()]", re.DOTALL)
# XGrammar's errors begin with a time and a place in its source.
_SOURCE_LINE = re.compile(r"\[[\d:]+\] \S+:\d+: ")
_INLINE_SCHEMA = re.compile(r"%json (.*)")


def limit_grammars(results: Any, manager: Any, obj: Any) -> Any:
    """Weighs a request's grammars in a thread, before the scheduler sees them."""
    grammars = _grammars_of(obj) if has_clients(manager) else None
    return _after_weighing(grammars, results) if grammars else results


async def refuse_bad_grammars(manager: Any, obj: Any) -> None:
    """Also refuses one that XGrammar cannot read."""
    if grammars := _grammars_of(obj):
        if has_clients(manager):
            await asyncio.to_thread(check_grammars, grammars)
        await asyncio.to_thread(_check_syntax, grammars)


def _grammars_of(obj: Any) -> frozenset[tuple[str, str]]:
    from sglang.srt.runtime_context import get_exec

    return frozenset(
        (kind, settings[kind])
        for settings in listed(obj.sampling_params or {})
        for kind in GRAMMARS
        if isinstance(settings.get(kind), str) and get_exec().kernel.grammar_backend == "xgrammar"
    )


@functools.lru_cache(maxsize=32)
def _check_syntax(grammars: frozenset[tuple[str, str]]) -> None:
    for kind, text in grammars:
        try:
            list(_read(kind, text))
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            cause = _SOURCE_LINE.sub("", str(error)).strip()
            raise ValueError(f"The schema or grammar cannot be compiled: {cause:.300}") from error


async def _after_weighing(grammars: frozenset[tuple[str, str]], results: Any) -> AsyncIterator[Any]:
    async with contextlib.aclosing(results):
        await asyncio.to_thread(check_grammars, grammars)
        async for result in results:
            yield result


# An agent sends the same tools with every request.
@functools.lru_cache(maxsize=32)
def check_grammars(grammars: frozenset[tuple[str, str]]) -> None:
    """Takes each grammar's kind and text."""
    from sglang_cohere.host.http.checks.grammar_cost import CostMeter

    if (characters := sum(len(text) for _, text in grammars)) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"The request's schema or grammar has {characters:,} characters; the limit is "
            f"{MAX_GRAMMAR_CHARACTERS:,}. Shorten it, or constrain fewer tools."
        )
    meter = CostMeter()
    for kind, text in grammars:
        _check_readable(kind, text)
        # The scheduler says what is wrong with a grammar that XGrammar cannot read.
        with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):
            for grammar in _read(kind, text):
                meter.add(grammar)
        _check_steps(meter.steps)


def _check_readable(kind: str, text: str) -> None:
    """Some grammars stall XGrammar, or overflow its stack, before it has rules to count."""
    if kind in ("regex", "ebnf"):
        _check_groups(text)
        return
    nodes: list[dict[str, Any]] = []
    with contextlib.suppress(RecursionError, ValueError):
        json.loads(text, object_hook=lambda node: _noted(node, nodes))
    for inner in [node["grammar"] for node in nodes if isinstance(node.get("grammar"), str)]:
        _check_groups(inner)
        for schema in _INLINE_SCHEMA.findall(inner):
            with contextlib.suppress(RecursionError, ValueError):
                json.loads(schema, object_hook=lambda node: _noted(node, nodes))
    # It follows a chain of references again from each of its links.
    steps: float = sum("$ref" in node for node in nodes) ** 2 / _REFERENCE_PAIRS_A_STEP
    for node in nodes:
        keys = node.get("patternProperties")
        for pattern in (node.get("pattern"), *(keys if isinstance(keys, dict) else ())):
            _check_groups(pattern if isinstance(pattern, str) else "")
        # It writes a rule for each remainder, and for each property at each count.
        rules = divisor if (divisor := _number(node, "multipleOf")) <= _MAX_DIVISOR else 0
        if isinstance(properties := node.get("properties"), dict):
            count = max(_number(node, "minProperties"), _number(node, "maxProperties"))
            rules += len(properties) * min(count, len(properties))
        steps += _STEPS_A_RULE * rules
    _check_steps(steps)


def _noted(node: dict[str, Any], nodes: list[dict[str, Any]]) -> dict[str, Any]:
    nodes.append(node)
    return node


def _number(node: dict[str, Any], key: str) -> float:
    value = node.get(key)
    return value if isinstance(value, int | float) and value > 0 else 0


def _check_groups(pattern: str) -> None:
    changes = ({"(": 1, ")": -1}.get(mark, 0) for mark in _MARKS.findall(pattern))
    if max(itertools.accumulate(changes), default=0) > MAX_GRAMMAR_NESTING:
        raise ValueError(
            f"A pattern or grammar nests parentheses more than {MAX_GRAMMAR_NESTING} levels deep."
        )


def _check_steps(steps: float) -> None:
    if steps > MAX_GRAMMAR_STEPS:
        raise ValueError(
            f"The request's schema or grammar would take more than {MAX_GRAMMAR_STEPS:,} steps "
            "to compile, which is the limit. Give an object fewer optional properties, shorten "
            "or unnest a pattern's repetitions, or constrain fewer tools."
        )


def _read(kind: str, text: str) -> Iterator[Any]:
    """As SGLang's backend does."""
    from xgrammar import Grammar

    if kind == "regex":
        yield Grammar.from_regex(text)
    elif kind == "ebnf":
        try:
            yield Grammar.from_ebnf(text)
        except RuntimeError:
            yield Grammar.from_lark(text)
    elif kind == "json_schema":
        yield Grammar.from_json_schema(text)
    elif (tag := json.loads(text, object_hook=_with_schema)).get("structures") is None:
        yield Grammar.from_structural_tag(json.dumps(tag))
    else:
        schemas = [structure.get("schema") or {} for structure in tag["structures"]]
        formats = [{"type": "json_schema", "json_schema": schema} for schema in schemas]
        either = {"type": "or", "elements": formats}
        yield Grammar.from_structural_tag({"type": "structural_tag", "format": either})


def _with_schema(node: dict[str, Any]) -> dict[str, Any]:
    """SGLang takes a format that lacks its schema for any JSON."""
    lacks_it = node.get("type") == "json_schema" and node.get("json_schema") is None
    return node | {"json_schema": {}} if lacks_it else node
