"""Requests whose logprobs, grammars or replies would hold up everyone else."""

import json
import re
import time
from pathlib import Path

import pytest
import requests

from sglang_cohere.chat.conversation import Conversation, Message, Tool
from sglang_cohere.chat.markers import Generation
from sglang_cohere.chat.prompt.grammar import grammar_for
from sglang_cohere.host.http import limits
from sglang_cohere.host.http.checks.grammar import check_grammars
from support.chat import KEY, QUESTION

PAGE = (Path(__file__).parents[3] / "docs" / "operations.md").read_text()
STRING = {"type": "string"}
CHAT = {"model": "m", "messages": QUESTION, "max_tokens": 1}
ALL_IDS = list(range(256_000))


def logprobs(prompt, top=0, start=-1, **settings):
    fields = {"return_logprob": True, "top_logprobs_num": top, "logprob_start_len": start}
    key = "text" if isinstance(prompt[0], str) else "input_ids"
    return {key: prompt, "sampling_params": {"max_new_tokens": 1, **settings}, **fields}


def assert_refused(chatting, route, body, limit):
    started = time.monotonic()
    reply = chatting.post(route, body)
    assert (reply.status_code, f"{limit:,}" in reply.text) == (400, True), reply.text[:500]
    assert time.monotonic() - started < 20
    assert f"{limit:,}" in PAGE


TOO_MANY_LOGPROBS = {
    "prompt": ("/generate", logprobs([7] * 400, 8192, 0)),
    "reply": ("/generate", logprobs([7], 8192, max_new_tokens=400)),
    "ids": ("/generate", logprobs([7] * 8, start=0) | {"token_ids_logprob": ALL_IDS}),
    "batch": ("/generate", logprobs([[7] * 100] * 20, 1000, 0)),
    "batch of texts": ("/generate", logprobs(["a b " * 50] * 20, 1000, 0)),
    "n": ("/generate", logprobs([7] * 100, 1000, 0, n=20)),
    "beams": ("/generate", logprobs([7], 1000, max_new_tokens=100, beam_width=20)),
    "copies of ids": (
        "/generate",
        {"text": "a", "sampling_params": {"n": 4096}, "token_ids_logprob": ALL_IDS},
    ),
    "masks": (
        "/generate",
        logprobs([7], max_new_tokens=400, top_k=4000) | {"return_sampling_mask": True},
    ),
    "echo": (
        "/v1/completions",
        {"model": "m", "prompt": [[7] * 4000] * 16, "echo": True, "logprobs": 20},
    ),
    "chat": (
        "/v1/chat/completions",
        CHAT | {"logprobs": True, "top_logprobs": 20, "n": 100, "max_tokens": 1000},
    ),
    "score": (
        "/v1/score",
        {"model": "m", "query": [7], "items": [[8]] * 8, "label_token_ids": ALL_IDS},
    ),
}


@pytest.mark.parametrize("name", TOO_MANY_LOGPROBS)
def test_too_many_logprobs_are_refused(chatting, name):
    assert_refused(chatting, *TOO_MANY_LOGPROBS[name], limits.MAX_LOGPROBS)


def test_usual_logprobs_are_served(chatting):
    scored = {"model": "m", "prompt": [[7] * 100] * 4, "echo": True, "logprobs": 20}
    assert chatting.post("/v1/completions", scored | {"max_tokens": 1}).status_code == 200
    assert chatting.post("/generate", logprobs([7] * 400, 8192)).status_code == 200
    whole_row = logprobs([7] * 400) | {"token_ids_logprob": ALL_IDS}
    assert chatting.post("/generate", whole_row).status_code == 200


def test_reply_with_no_length_of_its_own_ends_at_the_limit(chatting):
    body = logprobs([7], max_new_tokens=None, ignore_eos=True, top_k=1)
    # These ids count, and without `return_logprob` they cost nothing.
    body |= {"return_logprob": False, "token_ids_logprob": ALL_IDS}
    info = chatting.post("/generate", body).json()["meta_info"]
    assert info["completion_tokens"] == limits.MAX_LOGPROBS // len(ALL_IDS)
    assert info["finish_reason"]["type"] == "length"


@pytest.mark.parametrize(("prompt", "start", "n"), [(1, -1, 1), (1, -1, 2), (400, 0, 1)])
def test_stream_that_repeats_its_logprobs_grows_only_with_its_length(chatting, prompt, start, n):
    body = logprobs([7] * prompt, 500, start, max_new_tokens=200, ignore_eos=True, n=n)
    lines = chatting.post("/generate", body | {"stream": True}).content.split(b"\n\n")[:-2]
    # The last chunk of each reply is always sent, and so the one before it was not waited out.
    allowed = n * (2 * 200 * limits.STREAM_BYTES_PER_TOKEN + 2 * len(lines[-1]))
    assert sum(map(len, lines)) < allowed
    infos = [json.loads(line.removeprefix(b"data: "))["meta_info"] for line in lines]
    assert len(infos) > 2 * n
    assert [len(i["output_top_logprobs"]) for i in infos if i["finish_reason"]] == [200] * n


def optional(count, name="property", value=STRING, **others):
    return {"type": "object", "properties": {f"{name}_{i}": value for i in range(count)}, **others}


def calls_of(schemas):
    tools = [Tool(f"tool_{index}", "", schema) for index, schema in enumerate(schemas)]
    conversation = Conversation([Message("user", "Hi")], tools=tools, tool_choice="required")
    return grammar_for(conversation, Generation.COMMAND_3, None, may_think=True)


def check(kind, grammar):
    check_grammars(
        frozenset([(kind, grammar if isinstance(grammar, str) else json.dumps(grammar))])
    )


HUGE = optional(2000)
NESTED_REPEATS = "((.{1,100}){1,100}){1,100}"
REFERENCES = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)}
COSTLY = {
    "optional properties": ("json_schema", HUGE),
    "several objects": ("json_schema", {"anyOf": [optional(800, name) for name in "abcd"]}),
    "counted properties": ("json_schema", optional(5000, minProperties=2500)),
    "divisors": ("json_schema", {"anyOf": [{"multipleOf": 500 + i} for i in range(500)]}),
    "references": ("json_schema", {"$defs": REFERENCES, "$ref": "#/$defs/d0"}),
    "pattern": ("json_schema", STRING | {"pattern": f"^{NESTED_REPEATS}$"}),
    "deep pattern": ("json_schema", STRING | {"pattern": "(" * 100_000 + ")" * 100_000}),
    "repeats": ("regex", NESTED_REPEATS),
    "optional text": ("regex", ".?" * 20),
    "optional letters": ("regex", "a?" * 300),
    "ebnf": ("ebnf", "root ::= (([^x]{1,100}){1,100}){1,100}"),
    "lark": ("ebnf", f"start: /{NESTED_REPEATS}/"),
    "tools": ("structural_tag", calls_of(optional(300, f"a{i}") for i in range(50))),
    "older tag": ("structural_tag", {"structures": [{"schema": HUGE}], "triggers": []}),
}
RECORD = {
    "id": STRING | {"format": "uuid"},
    "mail": STRING | {"format": "email"},
    "name": STRING | {"pattern": "^[a-zA-Z0-9_-]{1,64}$"},
    "note": STRING | {"minLength": 1, "maxLength": 100_000},
    "parts": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1000},
    "price": {"type": "number", "minimum": 0, "maximum": 1e6, "multipleOf": 0.01},
}
USUAL = {
    "an agent's tools": ("structural_tag", calls_of(optional(8, f"a{i}") for i in range(400))),
    "records": ("structural_tag", calls_of([{"type": "object", "properties": RECORD}] * 100)),
    "optional properties": ("json_schema", optional(1000)),
    "required properties": ("json_schema", HUGE | {"required": list(HUGE["properties"])}),
    "enum": ("json_schema", {"enum": [f"value {i}" for i in range(10_000)]}),
    "line": ("regex", r"[^\n]{1,2000}"),
    "mail": ("regex", r"[\w.%+-]{1,64}@([a-zA-Z0-9-]{1,63}\.){1,8}[a-zA-Z]{2,63}"),
    "words": ("regex", r"(\w+ ?){1,100}"),
    "unreadable": ("json_schema", "{"),
}


@pytest.mark.parametrize("name", COSTLY)
def test_costly_grammar_is_refused(name):
    # Our own grammar for these tools is refused for its length, before it is weighed.
    cause = "characters; the limit" if name == "tools" else "steps to compile|levels deep"
    with pytest.raises(ValueError, match=cause):
        check(*COSTLY[name])


@pytest.mark.parametrize("name", USUAL)
def test_grammar_that_people_send_passes(name):
    check(*USUAL[name])


REPEATS = COSTLY["pattern"][1]
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": REPEATS}}
ITS_TEXT = {"format": {"type": "json_schema", "name": "a", "schema": REPEATS}}
BATCH = [{"json_schema": json.dumps(optional(800, name))} for name in "abcd"]
COSTLY_REQUESTS = {
    "response_format": ("/v1/chat/completions", CHAT | {"response_format": FORMAT}),
    "stream": ("/v1/chat/completions", CHAT | {"response_format": FORMAT, "stream": True}),
    "regex": ("/v1/completions", {"model": "m", "prompt": "a", "regex": NESTED_REPEATS}),
    "responses": ("/v1/responses", {"model": "m", "input": "a", "text": ITS_TEXT}),
    "ollama": ("/api/generate", {"model": "m", "prompt": "a", "format": REPEATS}),
    "batch": ("/generate", {"text": ["a"] * len(BATCH), "sampling_params": BATCH}),
}


@pytest.mark.parametrize("name", COSTLY_REQUESTS)
def test_costly_grammar_gets_a_400_on_each_api(chatting, name):
    assert_refused(chatting, *COSTLY_REQUESTS[name], limits.MAX_GRAMMAR_STEPS)


def test_overlong_grammar_is_refused_unread(chatting):
    body = {"text": "a", "sampling_params": {"regex": "a" * (limits.MAX_GRAMMAR_CHARACTERS + 1)}}
    assert_refused(chatting, "/generate", body, limits.MAX_GRAMMAR_CHARACTERS)


def test_flush_after_a_hang_up_does_not_wait_for_the_compile(chatting):
    def send(route, timeout, **body):
        headers = {"Authorization": f"Bearer {KEY}"}
        url = chatting.server.url + route
        return requests.post(url, json=body, headers=headers, timeout=timeout)

    settings = {"json_schema": json.dumps(optional(1100))}
    with pytest.raises(requests.Timeout):
        send("/generate", 2, text="a", rid="left", sampling_params=settings)
    send("/abort_request", 3, rid="left")
    assert any(send("/flush_cache", 3).ok or time.sleep(0.2) for _ in range(20))
    assert send("/generate", 60, text="a", sampling_params={"regex": "yes"}).json()["text"] == "yes"


@pytest.mark.parametrize(
    ("row", "route"),
    [
        ("OpenAI's routes", "/v1/completions"),
        pytest.param("`/generate`", "/generate", marks=pytest.mark.slow),
    ],
)
def test_largest_n_is_the_one_that_the_page_states(tight, row, route):
    def status(n):
        body = {"model": "m", "prompt": [5], "max_tokens": 1, "n": n}
        if route == "/generate":
            body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 0, "n": n}}
        return requests.post(tight.server.url + route, json=body, timeout=300).status_code

    stated = int(re.search(rf"\| `n` on {row} \| ([\d,]+)", PAGE)[1].replace(",", ""))
    assert (status(stated), status(stated + 1)) == (200, 400)
