"""Grammars that take long to compile, or that allow nothing."""

import json
import time

from support.host.stock import mended_at
from support.host.stock_engine import Engine

_GENERATE = "managers.tokenizer_manager.TokenizerManager.generate_request"


def slow_schema():
    """Takes about two seconds to compile, so that a fast machine cannot finish it early."""
    properties = {f"p{index}": {"type": "string"} for index in range(4000)}
    return json.dumps({"type": "object", "properties": properties})


def cpu_seconds(action):
    """What all threads compute meanwhile. Unlike the clock, it ignores the machine's load."""
    start = time.process_time()
    action()
    return time.process_time() - start


@mended_at(_GENERATE)
def test_grammar_that_allows_no_token_gets_a_500(tmp_path):
    settings = {"ebnf": 'root ::= "a" never\nnever ::= never', "ignore_eos": False}
    reply = Engine(tmp_path).generate(sampling_params=settings | {"max_new_tokens": 4})
    assert reply.status_code == 500
    assert "Grammar" in reply.text


@mended_at(_GENERATE)
def test_compile_goes_on_after_its_request_has_timed_out(tmp_path):
    engine = Engine(tmp_path)
    grammars = engine.scheduler.grammar_manager
    grammars.SGLANG_GRAMMAR_MAX_POLL_ITERATIONS = 2
    reply = engine.generate(sampling_params={"json_schema": slow_schema()})
    assert "timed out" in reply.text
    assert cpu_seconds(grammars.grammar_backend.executor.shutdown) > 0.1


@mended_at("constrained.xgrammar_backend.XGrammarGrammarBackend.reset")
def test_flush_waits_for_a_compile_that_is_under_way(tmp_path):
    backend = Engine(tmp_path).scheduler.grammar_manager.grammar_backend
    start = time.process_time()
    compiling, _ = backend.get_cached_or_future_value(("json", slow_schema()), False)
    while time.process_time() < start + 0.1 and not compiling.done():
        time.sleep(0.005)
    assert not compiling.done()
    during_flush = cpu_seconds(backend.reset)
    assert during_flush > cpu_seconds(compiling.result)
