"""STANDALONE and EAGLE on a CPU, through the stock launcher."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import serve
from sglang_cohere.host.cpu.drafting.ngram import guess_next
from support import drafts
from support.checkpoints.gguf_models import write_gguf
from support.drafts import assert_greedy, draft_flags, generate
from support.models import MOE, WINDOW, write_llama, write_model
from support.parity import BFLOAT16_MEAN_ERROR, ask, errors, prompt
from support.servers import CHUNK, serving

slow = pytest.mark.slow
UNTIED = {**SMALL, "tie_word_embeddings": False}
LIKELY = drafts.few_likely_tokens(12)
POOL = 400
count_chains = functools.partial(
    drafts.count_matching_chains, repeats=lambda tokens: guess_next(tokens, drafts.STEPS, 1)
)


def write_draft(algorithm, folder):
    if algorithm == "EAGLE":
        return drafts.write_eagle_head(folder, UNTIED)
    return drafts.write_sibling(folder, UNTIED, LIKELY)


def reference_logits(algorithm, draft, served):
    if algorithm == "EAGLE":
        return drafts.EagleReference(draft, served.reference).logits
    return functools.partial(drafts.standalone_logits, Reference(draft))


@pytest.fixture(scope="module", params=["STANDALONE", "EAGLE"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    path = write_model(folder / "model", UNTIED, LIKELY)
    draft = write_draft(request.param, folder / "draft")
    spy = drafts.Spy(folder / "spy")
    flags = [*draft_flags(request.param, draft), *spy.flags, "--chunked-prefill-size", CHUNK]
    flags += ["--max-total-tokens", POOL, "--schedule-conservativeness", 0.05]
    with serving(path, "float32", *flags, env={"SGLANG_SWA_EVICTION_INTERVAL": "2"}) as served:
        logits = reference_logits(request.param, draft, served)
        yield SimpleNamespace(served=served, server=served.server, spy=spy, logits=logits)


def test_drafts_logits_match_a_plain_reference_past_the_window(pair):
    pair.server.flush_cache()
    pair.spy.take()
    (reply,) = ask(pair.server, [prompt(3 * WINDOW + 1)], 40)
    assert_greedy(pair.served, [reply])
    found = pair.spy.take()
    matched, steps = count_chains(found, reply, pair.logits)
    assert matched == steps > 5
    assert reply["spec_verify_ct"] < 39, "no draft was accepted"
    shifted = count_chains(found, reply, lambda ids: pair.logits([*ids[:-2], 5, ids[-1]]))
    assert shifted[0] == 0


def test_reply_is_unchanged_on_a_prefix_hit(pair):
    shared = prompt(30, seed=1)
    ask(pair.server, [[*shared, 7]], 1)
    ask(pair.server, [[*shared, 8]], 1)
    replies = ask(pair.server, [shared + prompt(3), [*shared, 9]], 60)
    assert [reply["cached_tokens"] for reply in replies] == [30, 30]
    assert_greedy(pair.served, replies)


def test_replies_are_unchanged_after_a_retraction(pair):
    # SGLang reserves all of a reply that ignores the end token, and then never retracts.
    sampling = {"temperature": 0, "max_new_tokens": 220}
    prompts = [prompt(20 + seed, seed) for seed in range(6)]
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    replies = pair.server.post("/generate", {**body, "top_logprobs_num": 5})
    replies = [{**r["meta_info"], "prompt": ids} for r, ids in zip(replies, prompts, strict=True)]
    assert any(reply["num_retractions"] for reply in replies)
    assert_greedy(pair.served, replies)


def test_more_requests_than_lanes_come_and_go(pair):
    with ThreadPoolExecutor(12) as pool:
        prompts = [prompt(2 + seed, seed) for seed in range(12)]
        batches = pool.map(lambda ids: ask(pair.server, [ids], 3 * len(ids)), prompts)
    assert_greedy(pair.served, [reply for batch in batches for reply in batch])


@pytest.mark.parametrize("min_p", [0, 0.4])
def test_sampled_tokens_keep_their_distribution(pair, min_p):
    """Accepting too many drafts, or too few, would move the count of each rank."""
    ids = prompt(10)
    temperature = 6.0
    surprise, variance, accepted = 0, 0, 0
    for _ in range(4):
        settings = {"temperature": temperature, "top_k": 3, "min_p": min_p, "max_new_tokens": 250}
        reply = generate(pair.server, ids, **settings)
        tokens = reply["output_ids"]
        top = pair.served.reference.logprobs(ids + tokens[:-1])[-250:].topk(3)
        chances = (top.values / temperature).softmax(1)
        is_drawn = top.indices == torch.tensor(tokens)[:, None]
        assert (chances / chances[:, :1])[is_drawn].min() > 0.999 * min_p
        chances *= chances >= min_p * chances[:, :1]
        chances /= chances.sum(1, keepdim=True)
        surprise += (is_drawn.float() - chances).sum(0)
        variance += (chances * (1 - chances)).sum(0)
        accepted += 250 - reply["meta_info"]["spec_verify_ct"]
    assert accepted > 50
    assert (surprise.abs() < 4.5 * variance.sqrt()).all()


def test_request_with_a_penalty_counts_each_token_once_and_gets_drafts(pair):
    ids = prompt(12)
    reply = generate(pair.server, ids, temperature=0, frequency_penalty=0.1, max_new_tokens=120)
    tokens = reply["output_ids"]
    logprobs = pair.served.reference.logprobs(ids + tokens[:-1])[-120:]
    used = torch.nn.functional.one_hot(torch.tensor(tokens), SMALL["vocab_size"])
    assert tokens == (logprobs - 0.1 * (used.cumsum(0) - used)).argmax(1).tolist()
    assert reply["meta_info"]["spec_verify_ct"] < 119


def test_request_with_a_grammar_gets_drafts_that_obey_it(pair):
    schema = {"type": "array", "items": {"enum": ["abcdefgh", "zyxwvuts"]}}
    schema |= {"minItems": 4, "maxItems": 4}
    sampling = {"temperature": 0, "json_schema": json.dumps(schema), "ignore_eos": False}
    reply = generate(pair.server, prompt(11), **sampling, max_new_tokens=300)
    words = json.loads(reply["text"])
    assert len(words) == 4
    assert set(words) <= set(schema["items"]["enum"])
    assert reply["meta_info"]["spec_verify_ct"] <= len(reply["output_ids"]) - 20


def test_adaptive_length_and_a_short_lane_leave_replies_unchanged(tmp_path):
    path = write_model(tmp_path / "model", {**MOE, "tie_word_embeddings": False}, LIKELY)
    draft = write_model(tmp_path / "draft", {**UNTIED, "num_hidden_layers": 1}, LIKELY)
    flags = [*draft_flags("STANDALONE", draft)[:4], "--speculative-draft-window-size", 40]
    with serving(path, "float32", *flags) as served:
        assert_greedy(served, ask(served.server, [prompt(100)], 200))
        assert_greedy(served, ask(served.server, [prompt(9), prompt(60)], 100))


@slow
@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE"])
def test_two_ranks_draft_alike(tmp_path, algorithm):
    path = write_model(tmp_path / "model", UNTIED, LIKELY)
    draft = write_draft(algorithm, tmp_path / "draft")
    spy = drafts.Spy(tmp_path / "spy")
    flags = [*draft_flags(algorithm, draft), *spy.flags, "--tp-size", 2]
    with serving(path, "float32", *flags) as served:
        (reply,) = ask(served.server, [prompt(3 * WINDOW + 1)], 40)
    assert_greedy(served, [reply])
    logits = reference_logits(algorithm, draft, served)
    matched, steps = count_chains(spy.take(), reply, logits)
    assert matched == steps > 5


@slow
@pytest.mark.parametrize(("algorithm", "width"), [("STANDALONE", "int4"), ("EAGLE", "int8")])
def test_rounded_model_gives_the_same_reply_with_a_rounded_draft(tmp_path, algorithm, width):
    path = write_model(tmp_path / "model", UNTIED, LIKELY)
    draft = write_draft(algorithm, tmp_path / "draft")
    replies = []
    for flags in ([], draft_flags(algorithm, draft)):
        with serving(path, "bfloat16", "--quantization", width, *flags) as served:
            replies += ask(served.server, [prompt(30)], 60)
    assert drafts.tokens_of(replies[0]) == drafts.tokens_of(replies[1])
    assert replies[1]["spec_verify_ct"] < 59


@slow
@pytest.mark.usefixtures("own_cache")
def test_gguf_file_drafts_for_a_checkpoint_of_another_format(tmp_path, exported):
    draft = write_gguf(exported / "source", tmp_path / "draft.gguf", ["Q8_0"])
    flags = ["--quantization", "compressed-tensors", *draft_flags("STANDALONE", draft)]
    with serve(exported / "ct-w8a8", *flags) as server:
        (reply,) = ask(server, [prompt(30)], 60)
    assert errors(Reference(exported / "ct-w8a8-values"), [reply]).mean() < BFLOAT16_MEAN_ERROR
    assert reply["spec_verify_ct"] < 30


@slow
def test_ngram_keeps_another_familys_reply(tmp_path):
    flags = ["--speculative-algorithm", "NGRAM", "--skip-tokenizer-init"]
    with serving(write_llama(tmp_path), "float32", *flags) as served:
        (reply,) = ask(served.server, [prompt(20) * 3], 200)
    assert reply["spec_verify_ct"] < 199
    assert_greedy(served, [reply])
