"""With no flag, a CPU server drafts from the prompt. No reply may show it."""

import functools

import pytest

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve
from support.drafts import few_likely_tokens
from support.host.resolving import resolve
from support.models import WINDOW, without, write_config, write_model
from support.parity import prompt
from support.servers import FIXED_POOLS

OFF = ("--speculative-algorithm", "NONE")
POOL = 400
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
COMMAND_R = without(SMALL, "sliding_window", "sliding_window_pattern") | {
    "architectures": ["CohereForCausalLM"],
    "model_type": "cohere",
}
COMPARED = ("finish_reason", "completion_tokens", "cached_tokens", "hidden_states")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    config = {**SMALL, "tie_word_embeddings": False, "max_position_embeddings": 2 * POOL}
    path = write_model(tmp_path_factory.mktemp("default"), config, few_likely_tokens(2))
    flags = ["--max-total-tokens", POOL, "--enable-return-hidden-states"]
    # A shared pool has bytes to spare, so that no reply could fill it.
    start = functools.partial(serve, path, *flags, is_admin=True, env=FIXED_POOLS)
    with start() as on, start(*OFF) as off:
        yield on, off


def replies(servers, ids, sampling, **fields):
    """What both servers answer, which must be the same, and the drafting one's steps."""
    found = []
    for server in servers:
        server.flush_cache()
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 150, **sampling}, **fields}
        found.append(server.post("/generate", body))
    seen = [
        {"text": reply["text"], "ids": reply["output_ids"]}
        | {k: v for k, v in reply["meta_info"].items() if k in COMPARED or k.startswith("output_")}
        for reply in found
    ]
    assert seen[0] == seen[1]
    return seen[0], found[0]["meta_info"].get("spec_verify_ct", 0)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 1, "top_k": 2, "sampling_seed": 5},
        {"temperature": 0, "frequency_penalty": 0.01, "repetition_penalty": 1.01},
        {"temperature": 0, "regex": "(abcabcabc|xyzxyzxyz){12}"},
    ],
    ids=["greedy", "seeded", "penalties", "grammar"],
)
def test_tokens_logprobs_and_states_have_the_same_bits(servers, sampling):
    fields = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [20, 7]}
    reply, steps = replies(
        servers, prompt(3 * WINDOW), sampling, return_hidden_states=True, **fields
    )
    assert steps < reply["completion_tokens"] - 10, "too few drafts were accepted"


def test_reply_ends_at_the_same_stop_wherever_that_lies_in_a_draft(servers):
    greedy = {"temperature": 0, "logit_bias": {"77": 100}}
    whole, steps = replies(servers, [77] * 30, {**greedy, "max_new_tokens": 12})
    assert steps == 1
    letter = whole["text"][: len(whole["text"]) // 12]
    for count in (2, 5):
        # Of two stops among a step's tokens, SGLang takes the first in the list.
        for stops in ("stop", "stop_regex"):
            sampling = {**greedy, stops: [letter * 9, letter * count]}
            reply, _ = replies(servers, [77] * 30, sampling, return_logprob=True)
            assert reply["completion_tokens"] == count
    late = {**greedy, "stop_token_ids": [77], "min_new_tokens": 6, "stop": letter * 4}
    replies(servers, [77] * 30, late, return_logprob=True)


def test_sampling_mask_is_returned(servers):
    sampling = {"top_k": 4, "sampling_seed": 1, "max_new_tokens": 40}
    reply, _ = replies(servers, prompt(9), sampling, return_sampling_mask=True)
    assert len(reply["output_token_sampling_mask"]) == 40


def test_reply_may_fill_the_pool(servers):
    sampling = {"temperature": 0, "logit_bias": {"77": 100}, "max_new_tokens": None}
    reply, _ = replies(servers, [77] * (POOL - 60), sampling)
    assert reply["finish_reason"]["type"] == "length"


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (SMALL, OFF),
        (SMALL, ["--attention-backend", "torch_native"]),
        (SMALL, ["--disable-radix-cache"]),
        (SMALL, ["--enable-mixed-chunk"]),
        (SMALL, ["--enable-lora", "--max-lora-rank", 4, "--lora-target-modules", "all"]),
        (SMALL, ["--page-size", 4]),
        (SMALL, ["--pp-size", 2]),
        (SMALL, ["--is-embedding"]),
        (COMMAND_R, []),
        (LLAMA, []),
    ],
)
def test_drafts_step_aside_and_the_start_goes_on(tmp_path, config, flags):
    assert resolve(write_config(tmp_path, config), *flags)["algorithm"] is None
