"""Cohere2 through the stock launcher, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sglang_cohere.cpu.library import runnable_instruction_sets
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.reference import Reference
from support.models import WINDOW, write_model
from support.parity import ask, assert_parity, errors, prompt
from support.servers import CHUNK, serving


@pytest.fixture(params=["tight", "plain"])
def served(request):
    served = request.getfixturevalue(request.param)
    served.server.flush_cache()
    return served


def test_prefill_and_decode_match_past_the_window(served):
    assert_parity(served, ask(served.server, [prompt(40)], prompt_logprobs=True))


def test_last_layer_skip_keeps_the_result(served):
    assert_parity(served, ask(served.server, [prompt(40)]))


def test_logprobs_from_the_middle_of_a_prompt_are_not_skipped(served):
    ids = prompt(45)
    reply = served.server.generate(
        ids, 4, return_logprob=True, top_logprobs_num=5, logprob_start_len=27
    )
    assert len(reply["meta_info"]["input_top_logprobs"]) == 45 - 27
    assert_parity(served, [{**reply["meta_info"], "prompt": ids}])


@pytest.mark.parametrize("length", [1, WINDOW, WINDOW + 1, WINDOW + 2, WINDOW + 3])
def test_prompts_at_the_edge_of_the_window_match(served, length):
    assert_parity(served, ask(served.server, [prompt(length)], 8, prompt_logprobs=True))


@pytest.mark.parametrize("own_tokens", [1, 3, 25])
def test_prefix_hit_matches(served, own_tokens):
    shared = prompt(30)
    ask(served.server, [[*shared, 7]], 1)
    ask(served.server, [[*shared, 8]], 1)
    replies = ask(served.server, [shared + prompt(own_tokens, seed=1)])
    assert replies[0]["cached_tokens"] == len(shared)
    assert_parity(served, replies)


def test_mixed_batch_matches(served):
    shared = prompt(30)
    prompts = [shared + prompt(n, seed=n) for n in (2, 19)] + [
        prompt(n) for n in (3, 61, 5 * CHUNK)
    ]
    with ThreadPoolExecutor() as pool:
        # Different lengths of reply let later prompts join requests that are decoding.
        batches = pool.map(lambda ids: ask(served.server, [ids], 10 + len(ids) % 50), prompts)
    assert_parity(served, [reply for batch in batches for reply in batch])


def test_answers_stay_right_after_sliding_slots_are_reused(tight):
    capacity = tight.server.memory_usage()
    prompts = [prompt(20 + seed % 2 * 10) + prompt(90, seed) for seed in range(12)]
    assert sum(map(len, prompts)) > 10 * capacity["token_capacity_swa"]
    assert_parity(tight, ask(tight.server, prompts, 60))
    assert_parity(tight, ask(tight.server, prompts, 5))


@pytest.mark.parametrize("window", [WINDOW - 1, WINDOW + 1])
@pytest.mark.parametrize("length", [3, 40], ids=["decode alone", "prefill"])
def test_parity_fails_when_the_window_is_off_by_one(served, window, length):
    replies = ask(served.server, [prompt(length)], 1 if length > WINDOW else 30, length > WINDOW)
    with pytest.raises(AssertionError):
        assert_parity(served, replies, served.reference_with(sliding_window=window))


def test_parity_fails_with_rotary_on_a_global_layer(served):
    wrong = served.reference_with()
    for layer in wrong.model.model.layers:
        # transformers rotates wherever this is set, and masks by the layer's type.
        layer.self_attn.sliding_window = layer.self_attn.sliding_window or 10**6
    with pytest.raises(AssertionError):
        assert_parity(served, ask(served.server, [prompt(40)], prompt_logprobs=True), wrong)


def test_parity_fails_without_logit_scale(served):
    with pytest.raises(AssertionError):
        assert_parity(
            served, ask(served.server, [prompt(9)]), served.reference_with(logit_scale=1.0)
        )


def test_model_max_length_beats_max_position_embeddings(tight):
    assert_parity(tight, ask(tight.server, [prompt(100)], prompt_logprobs=True))


@pytest.mark.slow
def test_separate_projections_and_torch_native_match_past_a_lifted_context(tmp_path):
    path = write_model(tmp_path, {**SMALL, "max_position_embeddings": 32})
    flags = ["--attention-backend", "torch_native", "--context-length", 256]
    with serving(path, "float32", *flags, "--chunked-prefill-size", 32) as served:
        prompts = [prompt(n) for n in (WINDOW, WINDOW + 1, WINDOW + 2, 100)]
        assert_parity(served, ask(served.server, prompts, prompt_logprobs=True))
        assert_parity(served, ask(served.server, [[*prompts[-1], 5, 6]]))
        assert "lifts the 32 positions of config.json to 256" in served.server.log
        assert "sliding layers keep the whole context" in served.server.log


@pytest.mark.slow
def test_server_with_a_narrower_window_is_caught_and_equals_plain_transformers(tmp_path):
    path = write_model(tmp_path, SMALL)
    override = ["--json-model-override-args", f'{{"sliding_window": {WINDOW - 1}}}']
    with serving(path, "float32", *override) as served:
        replies = ask(served.server, [prompt(40)], prompt_logprobs=True)
    assert errors(served.reference, replies).max() > 0.1
    assert_parity(served, replies, Reference(path, sliding_window=WINDOW - 1))


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", ["avx512_bf16", "avx2", "portable"])
def test_bfloat16_matches_in_chunks_and_on_reused_slots(tmp_path, instruction_set):
    if instruction_set not in runnable_instruction_sets():
        pytest.skip(f"this CPU lacks {instruction_set}")
    env = {"SGLANG_COHERE_ISA": instruction_set}
    flags = ["--chunked-prefill-size", CHUNK, "--enable-mixed-chunk", "--max-running-requests", 2]
    with serving(write_model(tmp_path, SMALL), "bfloat16", *flags, env=env) as served:
        assert f"instruction set {instruction_set} " in served.server.log
        assert_parity(served, ask(served.server, [prompt(150, seed) for seed in range(8)], 150))
