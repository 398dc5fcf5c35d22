"""Real agents complete a session against a scripted model, and each token is computed once."""

import itertools
import json
import re
from typing import NamedTuple

import pytest

from support.agents.apis import APIS, events_of
from support.agents.programs import CONTEXT, MODEL, ClaudeCode, Codex, OllamaCli, OpenCode
from support.chat import action, chatting_with, scripting_proxy
from support.external.published import template_text

THINKING = "Next step.<|END_THINKING|>"
SUMMARY = "<summary>The logs of Oslo were read.</summary>"
# What each agent asks for when it compacts.
ASKS_FOR_SUMMARY = re.compile("summar", re.IGNORECASE)


class Exchange(NamedTuple):
    step: str
    body: str
    prompt: int = 0
    cached: int = 0
    written: int = 0


class Model:
    """Asks for the weather and a screenshot, and then reads logs until the context overflows."""

    def __init__(self):
        self.exchanges = []
        self._steps = {}

    def script_for(self, body):
        history = body.get("messages") or body["input"]
        last = json.dumps([one for one in history if one.get("role") != "system"][-1])
        done = [exchange.step for exchange in self.exchanges]
        if "logs" in done and "summary" not in done and ASKS_FOR_SUMMARY.search(last):
            step, script = "summary", _answer(SUMMARY)
        elif not body.get("tools"):
            step, script = "aside", _answer("A title")
        elif "summary" in done:
            step, script = "last answer", _answer("All done.")
        elif "first answer" in done:
            step, script = "logs", self._call(body, "logs", page=len(done))
        elif "screenshot" in done:
            step, script = "first answer", _answer("It is cold.")
        elif "weather" in done:
            step, script = "screenshot", self._call(body, "screenshot")
        else:
            step, script = "weather", self._call(body, "weather", city="Oslo")
        self._steps[id(body)] = step
        return THINKING + script

    def on_reply(self, body, reply):
        step, text = self._steps.pop(id(body)), json.dumps(body)
        if any(api.overflow in reply.text for api in APIS):
            self.exchanges.append(Exchange("overflow", text))
        elif not reply.ok:
            self.exchanges.append(Exchange(reply.text, text))
        else:
            self.exchanges.append(Exchange(step, text, *_counts(reply)))

    def _call(self, body, tool, **arguments):
        name = (
            f"desk_{tool}" if '"desk_logs"' in json.dumps(body["tools"]) else f"mcp__desk__{tool}"
        )
        # The model counts the calls of the whole conversation.
        count = sum(one.step in ("weather", "screenshot", "logs") for one in self.exchanges)
        return action((name, arguments)).replace('"0"', f'"{count}"')


def _answer(text):
    return f"<|START_TEXT|>{text}<|END_TEXT|>"


def _counts(reply):
    (api,) = (api for api in APIS if api.route in reply.url)
    events = (event.get("response", event) for event in reversed(events_of(reply)))
    return api.counts(next(event for event in events if event.get("usage")))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, template = tmp_path_factory.mktemp("agents"), template_text("north-mini-code")
    flags = ["--served-model-name", MODEL]
    with chatting_with(folder, template, *flags, is_real=True, context=CONTEXT) as served:
        yield served


@pytest.mark.parametrize(
    "kind",
    [Codex, *(pytest.param(kind, marks=pytest.mark.slow) for kind in (OpenCode, ClaudeCode))],
)
def test_agent_uses_mcp_survives_an_image_and_compacts(served, tmp_path, kind):
    model = Model()
    with scripting_proxy(served, model.script_for, model.on_reply) as url:
        agent = kind(tmp_path, url)
        first = agent.say("How cold is Oslo?", resumes=False)
        assert "It is cold." in first.stdout, first
        last = agent.say("Read the logs.", resumes=True)
    exchanges = [exchange for exchange in model.exchanges if exchange.step != "aside"]
    for one in exchanges:
        print(f"{one.step}: {one.prompt - one.cached} of {one.prompt} tokens computed")
    steps = " ".join(exchange.step for exchange in exchanges)
    overflow = "" if kind is Codex else " overflow"
    expected = f"weather screenshot first answer( logs)+{overflow} summary last answer"
    assert re.fullmatch(expected, steps), last
    assert "All done." in last.stdout, last
    assert "4 degrees in Oslo" in exchanges[1].body
    assert "image/png" in exchanges[2].body
    assert "The logs of Oslo were read." in exchanges[-1].body
    session = exchanges[: 3 + steps.count("logs")]
    for before, after in itertools.pairwise(session):
        assert after.cached >= before.prompt + before.written - 1, after.step


def test_codex_knows_an_overflow_and_does_not_retry(served, tmp_path):
    model = Model()
    with scripting_proxy(served, model.script_for, model.on_reply) as url:
        ended = Codex(tmp_path, url).say("7" * CONTEXT, resumes=False)
    assert "ran out of room" in ended.stderr
    assert [exchange.step for exchange in model.exchanges] == ["overflow"]


@pytest.mark.slow
def test_ollamas_own_program_chats_and_shows_the_model(served, tmp_path):
    with scripting_proxy(served, lambda _: THINKING + _answer("It is cold.")) as url:
        ollama = OllamaCli(tmp_path, url)
        assert "It is cold." in ollama.command("run", MODEL, "How cold is Oslo?").stdout
        assert re.search(
            rf"{MODEL} .* MB +100% CPU +{CONTEXT} +Forever", ollama.command("ps").stdout
        )
        assert re.search(rf"context length +{CONTEXT}", ollama.command("show", MODEL).stdout)
        assert MODEL in ollama.command("list").stdout
