"""What an agent needs, on each API alike."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sglang_cohere.evals.pictures import data_url, picture
from support.agents.apis import APIS, NORTHS_CONTEXT, ask_vendor, each_api, events_of, reply_to
from support.chat import KEY, QUESTION, action

PLAN = "<|START_THINKING|>I will ask.<|END_THINKING|>"
CALL = action(("weather", {"city": "Oslo"}))
IMAGE = data_url(picture(60, 30))


def ask(served, api, script, history=QUESTION, **fields):
    return reply_to(served, api.route, api.body(history, **fields), script)


def forced(api):
    choices = {"Messages": {"type": "any"}, "Cohere": "REQUIRED"}
    return {"tool_choice": choices.get(type(api).__name__, "required")}


each_api_with_grammars = pytest.mark.parametrize(
    "api", [api for api in APIS if api.route != "/api/chat"], ids=lambda api: type(api).__name__
)


@each_api
def test_replies_and_streams_have_the_vendors_types(chatting, api):
    pairs = []
    cases = [(PLAN + CALL, {}), (PLAN + "It is cold.", {}), (PLAN + CALL, api.limit(25))]
    for script, fields in cases:
        fields |= api.tools()
        pairs.append((api.reply_type, ask(chatting, api, script, **fields)))
        events = ask(chatting, api, script, stream=True, **fields)
        assert len(events) > 2
        pairs += [(api.event_type, event) for event in events]
    assert ask_vendor(api.reply_type, "validate", given=pairs) == []


def test_errors_have_the_vendors_types(chatting):
    def refusal(api):
        reply = chatting.post(api.route, api.body([{"role": "robot"}]))
        assert reply.status_code == 400
        return reply.json()

    completions, responses, messages, *_ = map(refusal, APIS)
    pairs = [("openai.types:ErrorObject", one["error"]) for one in (completions, responses)]
    assert ask_vendor("openai", "validate", given=pairs) == []
    pairs = [("anthropic.types:ErrorResponse", messages)]
    assert ask_vendor("anthropic", "validate", given=pairs) == []


@each_api
@pytest.mark.parametrize("reasons", [False, True], ids=["reasoning off", "reasoning on"])
def test_next_turn_finds_the_last_prompt_and_its_reply_in_the_cache(north, api, reasons):
    fields = api.tools() | ({} if reasons else api.no_reasoning)
    thinking = "Hm, é.\n<|END_THINKING|>" * reasons
    history = [{"role": "user", "content": f"{api.route} {reasons}"}]
    known = 0
    for script in (CALL, "<|START_TEXT|>It is cold.<|END_TEXT|>", "<|START_TEXT|>Yes.<|END_TEXT|>"):
        reply = ask(north, api, thinking + script, history, **fields)
        prompt, cached, written = api.counts(reply)
        # A reply's last token is never read by the model.
        assert cached >= known - 1
        known = prompt + written
        again = api.result(reply, "4") if script == CALL else {"role": "user", "content": "Sure?"}
        history = [*history, *api.said(reply), again]


@each_api
def test_stop_ends_only_the_answer(north, api):
    script = "One.\n\nTwo.<|END_THINKING|><|START_TEXT|>Three.\nFour.\n\nFive." + " on" * 500
    reply = ask(north, api, script, **api.stop("\n\n"))
    assert api.answer(reply) == "Three.\nFour."
    assert api.counts(reply)[2] < 400
    call = action(("weather", {"city": "Oslo"}))
    reply = ask(north, api, "<|END_THINKING|>" + call, **api.stop("Oslo"), **api.tools())
    assert api.arguments(reply) == {"city": "Oslo"}


@each_api
def test_reply_may_ask_for_more_than_the_context_leaves(north, api):
    assert api.answer(ask(north, api, "<|END_THINKING|>Hi", **api.limit(10**6))) == "Hi"


@each_api
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("length", [NORTHS_CONTEXT, 10**6])
def test_long_prompt_gets_the_apis_own_error_even_where_sglang_would_cut_it(
    north, api, stream, length
):
    reply = north.post(
        api.route, api.body([{"role": "user", "content": "x" * length}], stream=stream)
    )
    assert (reply.status_code, api.overflow in reply.text) == (400, True), reply.text
    assert any(str(NORTHS_CONTEXT - spare) in reply.text for spare in range(64))


def test_stated_context_is_what_a_request_can_use(north):
    (card,) = north.server.get("/v1/models")["data"]
    shown = north.post("/api/show", {"model": "any"}).json()["model_info"]
    stated = {
        card["max_model_len"],
        north.server.get("/v1/models")["models"][0]["context_length"],
        north.server.get(f"/v1/models/{card['id']}")["max_model_len"],
        north.server.get("/api/ps")["models"][0]["context_length"],
        shown[f"{shown['general.architecture']}.context_length"],
    }
    (context,) = stated
    body = {"messages": [{"role": "user", "content": "x" * (context - 700)}], "ignore_eos": True}
    used = reply_to(north, "/v1/chat/completions", body)["usage"]["total_tokens"]
    assert context - 8 <= used <= context <= NORTHS_CONTEXT


@each_api
def test_image_in_a_result_reaches_a_vision_model_and_does_not_stop_a_text_model(
    chatting, seeing, api
):
    call = ask(chatting, api, CALL, **api.tools())

    def body(image):
        history = [*QUESTION, *api.said(call), api.result(call, "Here.", image)]
        return api.body(history, **api.limit(1))

    def tokens(image):
        return api.counts(seeing.server.post(api.route, body(image)))[0]

    # Each further tile takes ten tokens.
    assert tokens(IMAGE) == tokens(data_url(picture(20, 20))) + 20
    plain, told = (api.counts(reply_to(chatting, api.route, body(i)))[0] for i in (None, IMAGE))
    assert told > plain + 10


@pytest.mark.parametrize(
    ("api", "route"),
    list(
        zip(
            APIS,
            ["/v1/tokenize", "/v1/responses/input_tokens", "/v1/messages/count_tokens"],
            strict=False,
        )
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_count_of_tokens_includes_the_images(chatting, seeing, api, route):
    call = ask(chatting, api, CALL, **api.tools())
    body = api.body([*QUESTION, *api.said(call), api.result(call, "Here.", IMAGE)], **api.limit(1))
    counted = seeing.server.post(route, body)
    used = api.counts(seeing.server.post(api.route, body))[0]
    assert counted.get("input_tokens", counted.get("count")) == used


@each_api
def test_pattern_that_no_grammar_can_hold_stops_no_request(north, api):
    schema = {"type": "object", "properties": {"city": {"type": "string", "pattern": r"^\p{L}+$"}}}
    for fields in (api.tools(schema), api.tools(schema, strict=True) | forced(api)):
        assert api.arguments(ask(north, api, "<|END_THINKING|>" + CALL, **fields)) == {
            "city": "Oslo"
        }


@each_api_with_grammars
@pytest.mark.parametrize("strict", [False, True], ids=["forced", "strict"])
def test_constrained_call_keeps_escapes_and_arguments_in_any_order(north, api, strict):
    text = {"type": "string", "minLength": 1}
    schema = {"properties": {"limit": {"type": "integer"}, "path": text, "text": text}}
    schema |= {"type": "object", "required": ["path", "text"]}
    arguments = {"text": 'a "b"\n\\c', "path": "x", "limit": 3}
    fields = api.tools(schema, strict=True) if strict else api.tools(schema) | forced(api)
    reply = ask(north, api, "<|END_THINKING|>" + action(("weather", arguments)), **fields)
    assert api.arguments(reply) == arguments


@each_api
@pytest.mark.parametrize(
    ("history", "cause"),
    [
        ([{"role": "user", "content": "\ud800"}], "lone surrogate"),
        ([{"role": "user", "content": "\udc00 "}], "lone surrogate"),
        ([{"role": "user", "content": [7] * 5000}], "content"),
    ],
)
def test_refusal_is_short_and_shows_no_path(chatting, api, history, cause):
    reply = chatting.post(api.route, api.body(history))
    assert (reply.status_code, cause in reply.text, "/" in reply.text) == (400, True, False)
    assert len(reply.text) < 400


def test_key_may_come_in_anthropics_header(chatting):
    import requests

    def status(key):
        url = f"{chatting.server.url}/v1/messages/count_tokens"
        body = {"messages": QUESTION}
        return requests.post(url, json=body, headers={"x-api-key": key}, timeout=60).status_code

    assert (status(KEY), status("wrong")) == (200, 401)


def test_request_that_waits_gets_events_and_a_bad_one_gets_its_status(north):
    """The server is paused, as if it were reading a long prompt."""

    def listen(api):
        body = api.body(QUESTION, stream=True) | north.says("<|END_THINKING|>!")
        times, lines = [time.monotonic()], []
        with north.post(api.route, body, stream=True) as reply:
            for line in reply.iter_lines(chunk_size=None, decode_unicode=False):
                if line.startswith((b"data: {", b"{")):
                    times.append(time.monotonic())
                    lines.append(json.loads(line.removeprefix(b"data: ")))
        return max(later - sooner for sooner, later in itertools.pairwise(times)), lines

    north.server.post("/pause_generation", {"mode": "in_place"})
    with ThreadPoolExecutor(len(APIS)) as pool:
        try:
            streams = [pool.submit(listen, api) for api in APIS]
            bad = APIS[0].tools({"type": "object", "properties": {"a": {"type": "x"}}}, strict=True)
            refusal = north.post(APIS[0].route, APIS[0].body(QUESTION, stream=True, **bad))
            time.sleep(17)
        finally:
            north.server.post("/continue_generation", {})
    assert (refusal.status_code, ".cc" in refusal.text) == (400, False)
    for api, stream in zip(APIS, streams, strict=True):
        silence, events = stream.result()
        assert (silence < 10, '"!"' in json.dumps(events)) == (True, True), api.route
        # Anthropic's client skips a ping before it looks at the types.
        pairs = [(api.event_type, event) for event in events if event != {"type": "ping"}]
        assert ask_vendor(api.event_type, "validate", given=pairs) == []


@each_api
def test_stream_that_is_aborted_says_so(north, api):
    body = api.body(QUESTION, stream=True) | north.says(" on" * 800)
    with north.post(api.route, body, stream=True) as reply:
        north.post("/abort_request", {"abort_all": True})
        assert "abort" in json.dumps(events_of(reply)[-1])
