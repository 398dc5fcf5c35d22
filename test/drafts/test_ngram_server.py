"""NGRAM through the stock launcher: drafts may change the speed and nothing else."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sglang_cohere.evals.random_model import SMALL
from support.drafts import assert_greedy, few_likely_tokens, generate
from support.models import WINDOW, write_model
from support.parity import ask, prompt
from support.servers import CHUNK, serving


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    config = {**SMALL, "tie_word_embeddings": False}
    path = write_model(tmp_path_factory.mktemp("drafting"), config, few_likely_tokens(3))
    flags = ["--speculative-algorithm", "NGRAM", "--chunked-prefill-size", CHUNK]
    flags += ["--max-running-requests", 4, "--max-total-tokens", 2048]
    with serving(path, "float32", *flags, env={"SGLANG_SWA_EVICTION_INTERVAL": "2"}) as served:
        yield served


def test_greedy_output_and_logprobs_are_unchanged_past_the_window(drafting):
    (reply,) = ask(drafting.server, [prompt(3 * WINDOW)], 300)
    assert reply["completion_tokens"] == 300
    assert reply["spec_verify_ct"] < 280, "no draft was accepted"
    assert_greedy(drafting, [reply])


def test_ragged_batches_and_reused_slots_stay_right(drafting):
    prompts = [prompt(5 + 13 * seed, seed) for seed in range(8)]
    with ThreadPoolExecutor(2) as pool:
        pairs = pool.map(lambda ids: ask(drafting.server, [ids], 100 + len(ids)), prompts)
    replies = [reply for pair in pairs for reply in pair] + ask(drafting.server, prompts, 150)
    assert_greedy(drafting, replies)


def test_drafts_come_from_the_prompt(drafting):
    # The reply depends on the whole prompt, so a bias dictates it instead.
    bias = {"temperature": 0, "logit_bias": {"77": 100}, "max_new_tokens": 12}
    fresh, quoting = (generate(drafting.server, ids, **bias) for ids in (prompt(20), [77] * 20))
    assert fresh["output_ids"] == quoting["output_ids"] == [77] * 12
    assert quoting["meta_info"]["spec_verify_ct"] == 1 < fresh["meta_info"]["spec_verify_ct"]


def test_sampled_tokens_keep_their_distribution(drafting):
    ids = prompt(10)
    temperature = 4.0
    surprise, variance, drafts = 0, 0, 0
    for _ in range(6):
        reply = generate(drafting.server, ids, temperature=temperature, top_k=2, max_new_tokens=300)
        tokens = reply["output_ids"]
        top = drafting.reference.logprobs(ids + tokens[:-1])[-300:].topk(2)
        first = (top.values / temperature).softmax(1)[:, 0]
        surprise += ((top.indices[:, 0] == torch.tensor(tokens)).float() - first).sum()
        variance += (first * (1 - first)).sum()
        drafts += 300 - reply["meta_info"]["spec_verify_ct"]
    assert drafts > 50
    assert abs(surprise) < 5 * variance.sqrt()


def test_penalty_counts_each_token_once_beside_a_request_that_drafts(drafting):
    ids = prompt(12)
    penalised = {"temperature": 0, "frequency_penalty": 0.1, "max_new_tokens": 120}
    quoting = {"temperature": 0, "logit_bias": {"77": 100}, "max_new_tokens": 400}
    body = {
        "input_ids": [ids, [77] * 20],
        "sampling_params": [{**penalised, "ignore_eos": True}, quoting],
    }
    reply, other = drafting.server.post("/generate", body)
    assert other["meta_info"]["spec_verify_ct"] < 200
    tokens = reply["output_ids"]
    logprobs = drafting.reference.logprobs(ids + tokens[:-1])[-120:]
    used = torch.nn.functional.one_hot(torch.tensor(tokens), SMALL["vocab_size"])
    assert tokens == (logprobs - 0.1 * (used.cumsum(0) - used)).argmax(1).tolist()


def test_grammar_holds_beside_a_request_that_drafts(drafting):
    schema = {"type": "array", "items": {"enum": ["aaaaaaaa"]}, "minItems": 4, "maxItems": 4}
    with ThreadPoolExecutor() as pool:
        free = pool.submit(ask, drafting.server, [prompt(9)], 300)
        sampling = {"json_schema": json.dumps(schema), "ignore_eos": False, "max_new_tokens": 400}
        reply = generate(drafting.server, prompt(11), temperature=0, **sampling)
    assert json.loads(reply["text"]) == ["aaaaaaaa"] * 4
    assert_greedy(drafting, free.result())


def test_reply_may_fill_the_context(drafting):
    context = SMALL["max_position_embeddings"]
    reply = generate(
        drafting.server,
        [77] * (context - 40),
        temperature=0,
        logit_bias={"77": 100},
        max_new_tokens=None,
    )
    assert 20 < len(reply["output_ids"]) <= 40
    assert_greedy(drafting, ask(drafting.server, [prompt(9)]))
