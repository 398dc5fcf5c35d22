"""Turns a JSON schema into a format of XGrammar's.

XGrammar's own conversion loses part of what a model means to write. It takes an object's keys in
one order, so an optional key that comes late is lost. And it allows no escape, and so no newline or
quote, in a string that has a length or a pattern. We write those parts as a Lark grammar, and leave
the others to it.
"""

import itertools
import json
from typing import Any

from sglang_cohere.chat.prompt.patterns import ANY_CHARACTER, escaped_pattern

# Unbounded, a model that dislikes the schema can write spaces until its tokens run out.
_MAX_SPACES = 40
# More required keys than this keep the schema's order among themselves, which loses none.
_MAX_PERMUTED = 4
# Beyond this, XGrammar would take a second for each token.
_MAX_MIN_LENGTH = 128
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_NOTES |= {"$schema", "$id", "$comment", "$defs", "definitions"}
_OF_STRINGS = {"minLength", "maxLength", "pattern"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": _OF_STRINGS,
}


class _BeyondUsError(Exception):
    """XGrammar must convert the whole schema, and says what is wrong with it."""


def format_for(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        if _needs_us(schema):
            return {"type": "grammar", "syntax": "lark", "grammar": _Writer(schema).grammar()}
    except _BeyondUsError:
        pass
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": _MAX_SPACES}


def _needs_us(node: Any) -> bool:
    if isinstance(node, list):
        return any(map(_needs_us, node))
    if not isinstance(node, dict):
        return False
    keys, required = node.get("properties"), node.get("required")
    has_optional = isinstance(keys, dict) and len(keys) > max(len(_listed(required)), 1)
    return has_optional or not _OF_STRINGS.isdisjoint(node) or any(map(_needs_us, node.values()))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _repeats(low: Any, high: Any) -> str:
    if not all(type(n) is int and 0 <= n < 2**31 for n in (low, high or 0)):
        raise _BeyondUsError
    if high is not None and high < low:
        raise _BeyondUsError
    return f"{{{low},{'' if high is None else high}}}"


class _Writer:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._rules: dict[str, str] = {}
        self._targets: dict[str, str] = {"#": "start"}
        self._waiting = ["#"]

    def grammar(self) -> str:
        lines = [rf"gap: /[ \n\r\t]/{{0,{_MAX_SPACES}}}", 'comma: gap "," gap']
        while self._waiting:
            reference = self._waiting.pop()
            lines.append(f"{self._targets[reference]}: {self._value(self._target(reference))}")
        return "\n".join(lines + [name + body for body, name in self._rules.items()])

    def _rule(self, body: str, attributes: str = "") -> str:
        return self._rules.setdefault(f"{attributes}: {body}", f"rule{len(self._rules)}")

    def _value(self, schema: Any) -> str:
        own = {k: v for k, v in schema.items() if k not in _NOTES} if type(schema) is dict else {}
        kind = own.get("type") or ("object" if "properties" in own else None)
        if own.keys() - {"type"} == {"$ref"} and isinstance(reference := own["$ref"], str):
            if reference not in self._targets:
                self._targets[reference] = f"target{len(self._targets)}"
                self._waiting.append(reference)
            return self._targets[reference]
        if own.keys() in ({"anyOf"}, {"oneOf"}) and (options := _listed(*own.values())):
            return self._rule(" | ".join(map(self._value, options)))
        if isinstance(kind, list) and kind and all(isinstance(one, str) for one in kind):
            kinds = dict.fromkeys(kind)
            return self._rule(" | ".join(self._value({**own, "type": one}) for one in kinds))
        if isinstance(kind, str) and kind in _KEYWORDS:
            # The keywords of other types say nothing about this one.
            others = own.keys() - {"type"} - set().union(*_KEYWORDS.values())
            write = {"object": self._object, "array": self._array, "string": self._string}[kind]
            if not others and (body := write(own)):
                return self._rule(body)
        elif isinstance(kind, str):
            own = {k: v for k, v in own.items() if not any(k in s for s in _KEYWORDS.values())}
        if '"$ref"' in (text := json.dumps(own if own else schema is not False)):
            raise _BeyondUsError
        return self._rule(f"%json {text if own or schema is False else '{}'}")

    def _target(self, reference: str) -> Any:
        node: Any = self._root
        first, *steps = reference.split("/")
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        if first != "#" or node is None:
            raise _BeyondUsError
        return node

    def _object(self, schema: dict[str, Any]) -> str | None:
        keys, required = schema.get("properties"), _listed(schema.get("required"))
        if not isinstance(keys, dict) or not keys or schema.get("additionalProperties"):
            return None
        if not all(isinstance(key, str) and key in keys for key in required):
            return None
        members = {
            key: self._rule(f'{_literal(key)} gap ":" gap {self._value(value)}')
            for key, value in keys.items()
        }
        wanted = set(required)
        needed = [rule for key, rule in members.items() if key in wanted]
        optional = [rule for key, rule in members.items() if key not in wanted]
        before = after = ""
        if optional:
            one = self._rule(" | ".join(optional))
            before, after = self._rule(f"({one} comma)*"), self._rule(f"(comma {one})*")
            if not needed:
                return f'"{{" gap ({one} {after} gap)? "}}"'
        orders = itertools.permutations(needed) if len(needed) <= _MAX_PERMUTED else [needed]
        ways = " | ".join(f" {after} comma ".join(order) for order in orders)
        return f'"{{" gap {before} ({ways}) {after} gap "}}"'

    def _array(self, schema: dict[str, Any]) -> str | None:
        low, high = schema.get("minItems") or 0, schema.get("maxItems")
        if not isinstance(schema.get("items"), dict) or high == 0:
            return None
        _repeats(low, high)
        item = self._value(schema["items"])
        items = f"{item} (comma {item}){_repeats(max(low - 1, 0), high and high - 1)} gap"
        return f'"[" gap ({items}){"" if low else "?"} "]"'

    def _string(self, schema: dict[str, Any]) -> str:
        """XGrammar too lets a pattern override the lengths."""
        pattern = schema.get("pattern")
        if isinstance(pattern, str) and (body := escaped_pattern(pattern)) is not None:
            return f'/"{body}"/'
        low, high = schema.get("minLength") or 0, schema.get("maxLength")
        _repeats(low, high)
        if high == 0 or low > _MAX_MIN_LENGTH:
            raise _BeyondUsError
        text = ANY_CHARACTER.repeated(f"{{{low}}}") * bool(low) + ANY_CHARACTER.repeated("*")
        if high is None:
            return f'/"{text}"/'
        # A counted repetition would take a second for each token. This counts an escape's letters.
        return f'"\\"" {self._rule(f"/{text}/", f"[max_chars={high}]")} "\\""'


def _literal(key: str) -> str:
    return json.dumps(json.dumps(key, ensure_ascii=False), ensure_ascii=False)
