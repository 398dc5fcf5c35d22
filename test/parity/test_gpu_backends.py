"""SGLang's GPU attention backends in a real server, on an emulated GPU, against transformers."""

import contextlib
import gzip
import json
import re

import pytest

from harness.gpu.collectives import count_all_reduces
from support.emulated_gpu import assert_real_loop, emulating
from support.models import COMMAND_R, GPU_SHAPED, WINDOW, write_config, write_model
from support.parity import ask, assert_parity, errors, prompt
from support.servers import FIXED_POOLS, serving

slow = pytest.mark.slow
OTHERS = [pytest.param(name, marks=slow) for name in ("flashinfer", "fa3", "trtllm_mha", "aiter")]
NGRAM = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 7]


@contextlib.contextmanager
def emulated(folder, backend, *flags, fault="", config=GPU_SHAPED):
    path = write_model(folder / "model", config)
    env = emulating(fault)
    flags = ["--attention-backend", backend, "--skip-server-warmup", *flags]
    flags += ["--max-total-tokens", 1024, "--max-running-requests", 2]
    flags += ["--page-size", 16] if backend == "trtllm_mha" else []
    with serving(path, "float32", "--chunked-prefill-size", 32, *flags, env=env) as served:
        yield served


@pytest.fixture(scope="module", params=["triton", *OTHERS])
def served(request, tmp_path_factory):
    with emulated(tmp_path_factory.mktemp(request.param), request.param) as served:
        assert "our Triton kernels" in served.server.log
        assert ("loses a key 32k tokens back" in served.server.log) == (request.param == "aiter")
        is_hybrid = request.param != "aiter"
        assert bool(served.server.memory_usage()["token_capacity_swa"]) == is_hybrid
        assert served.server.get("/server_info")["enable_unified_memory"] == is_hybrid
        yield served


def test_prefill_matches_past_the_window_and_fails_off_by_one(served):
    replies = ask(served.server, [prompt(45), prompt(WINDOW + 2)], 1, prompt_logprobs=True)
    assert_parity(served, replies)
    for window in (WINDOW - 1, WINDOW + 1):
        assert errors(served.reference_with(sliding_window=window), replies).max() > 0.1


def test_decode_matches_across_the_window_and_fails_off_by_one(served):
    replies = ask(served.server, [prompt(WINDOW - 2), prompt(WINDOW - 1)], 6)
    assert_parity(served, replies)
    assert_real_loop(served.server, "Prefill", "Decode")
    for window in (WINDOW - 1, WINDOW + 1):
        assert errors(served.reference_with(sliding_window=window), replies).max() > 0.1


def test_cached_prefix_matches_after_sliding_slots_are_reused(served):
    ask(served.server, [prompt(64, seed) for seed in range(3)], 1)
    ask(served.server, [prompt(32)], 1)
    replies = ask(served.server, [prompt(32) + prompt(12)], 3)
    assert replies[0]["cached_tokens"] == 32
    assert_parity(served, replies)


def test_last_layer_runs_its_mlp_only_for_the_tokens_that_are_read(served, tmp_path):
    settings = {"output_dir": str(tmp_path), "activities": ["CPU"], "record_shapes": True}
    served.server.flush_cache()
    served.server.text("/start_profile", {**settings, "with_stack": False})
    replies = ask(served.server, [prompt(21, seed=9)], 1)
    served.server.text("/stop_profile", {})
    assert_parity(served, replies)
    events = json.loads(gzip.decompress(min(tmp_path.glob("*.gz")).read_bytes()))["traceEvents"]
    shapes = [event["args"]["Input Dims"] for event in events if event["name"] == "aten::mm"]
    down_inputs = [x for x, *_ in shapes if x[1] == GPU_SHAPED["intermediate_size"]]
    assert [tokens for tokens, _ in down_inputs] == [32, 1]  # A graph pads the prompt.


def test_logprobs_of_a_prompts_end_match_beside_a_request_that_wants_none(served):
    prompts = [prompt(14, seed=3), prompt(11, seed=4)]
    fields = {"return_logprob": True, "top_logprobs_num": 5, "logprob_start_len": [9, -1]}
    replies = served.server.generate(prompts, 1, **fields)
    replies = [{**r["meta_info"], "prompt": ids} for r, ids in zip(replies, prompts, strict=True)]
    assert len(replies[0]["input_top_logprobs"]) == 5
    assert_parity(served, replies)


@pytest.mark.parametrize(
    ("flags", "counts"),
    [([], {"1", "2", "16"}), pytest.param(["--bf16-gemm-backend", "torch"], set(), marks=slow)],
)
def test_our_product_serves_a_few_tokens_unless_another_is_named(
    tmp_path, monkeypatch, flags, counts
):
    monkeypatch.setenv("EMULATED_HOPPER", "1")
    with emulated(tmp_path, "fa3", *flags) as served:
        assert_parity(served, ask(served.server, [prompt(20)], 2) + ask(served.server, [[5, 6]], 1))
        assert set(re.findall(r"our product of (\d+)", served.server.log)) == counts


def drafted_replies(served):
    """The second time, the corpus knows the reply, so drafts are accepted to their full depth."""
    ask(served.server, [prompt(WINDOW - 2), prompt(20)], 12)
    return ask(served.server, [prompt(WINDOW - 2), prompt(20)], 12)


@pytest.mark.parametrize("backend", ["triton", *OTHERS])
def test_verification_of_drafts_matches_past_the_window(tmp_path, backend):
    with emulated(tmp_path, backend, *NGRAM) as served:
        assert_parity(served, replies := drafted_replies(served))
        assert min(reply["spec_accept_length"] for reply in replies) >= 2
        assert_real_loop(served.server, "Prefill", "Decode")
        assert ("do not branch" in served.server.log) == (backend not in ("fa3", "flashinfer"))


@slow
def test_triton_would_be_wrong_on_a_tree_of_drafts(tmp_path):
    with emulated(tmp_path, "triton", *NGRAM, fault="trees") as served:
        assert errors(served.reference, drafted_replies(served)).max() > 0.1


@slow
@pytest.mark.parametrize("flags", [["--enable-unified-memory"], []], ids=["shared", "fixed"])
def test_either_kind_of_pool_matches_when_asked_for(tmp_path, monkeypatch, flags):
    monkeypatch.setenv(*next(iter(FIXED_POOLS.items())))
    with emulated(tmp_path, "triton", *flags) as served:
        assert served.server.get("/server_info")["enable_unified_memory"] == bool(flags)
        assert_parity(served, ask(served.server, [prompt(45)], 6, prompt_logprobs=True))
        assert_parity(served, ask(served.server, [prompt(45) + prompt(5)], 2))


def eagle_flags(algorithm, draft):
    flags = ["--speculative-algorithm", algorithm, "--speculative-draft-model-path", draft]
    flags += ["--speculative-num-steps", 2, "--speculative-num-draft-tokens", 3]
    return [*flags, "--speculative-eagle-topk", 1]


@pytest.mark.parametrize(
    ("algorithm", "suffix"), [pytest.param("EAGLE", "Eagle", marks=slow), ("EAGLE3", "Eagle3")]
)
def test_eagle_draft_shares_our_tables_and_leaves_greedy_output_unchanged(
    tmp_path, algorithm, suffix
):
    sizes = {key: GPU_SHAPED[key] for key in ("vocab_size", "hidden_size", "head_dim")}
    draft = {"architectures": [f"LlamaForCausalLM{suffix}"], "model_type": "llama", **sizes}
    draft |= {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 64}
    if algorithm == "EAGLE3":
        draft["draft_vocab_size"] = None
        draft["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1]}
    flags = eagle_flags(algorithm, write_config(tmp_path / "draft", draft))
    with emulated(tmp_path, "fa3", *flags, "--speculative-draft-load-format", "dummy") as served:
        (reply,) = ask(served.server, [prompt(12)], 6)
        assert reply["spec_verify_ct"] > 0
        assert_real_loop(served.server, "Prefill", "Decode", "draft EAGLEDraft")
        assert_parity(served, [reply])
        tokens = [token for _, token, _ in reply["output_token_logprobs"]]
        assert served.reference.logprobs(prompt(12) + tokens)[11:-1].argmax(1).tolist() == tokens


@pytest.mark.parametrize("backend", ["fa3", pytest.param("triton", marks=slow)])
def test_model_as_its_own_draft_has_every_token_accepted_past_the_window(tmp_path, backend):
    """SGLang hides the first token from a draft, so all layers slide and that token is far back."""
    config = {**GPU_SHAPED, "sliding_window_pattern": 4}
    flags = eagle_flags("STANDALONE", tmp_path / "model")
    with emulated(tmp_path, backend, *flags, config=config) as served:
        (reply,) = ask(served.server, [prompt(2 * WINDOW + 4)], 10)
        assert reply["spec_verify_ct"] == 3
        assert_real_loop(served.server, "Prefill", "Decode", "draft EAGLEDraft")
        assert_parity(served, [reply])


@slow
def test_qk_norm_and_shared_kv_heads_match_on_two_ranks(tmp_path):
    config = {**COMMAND_R, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    with emulated(tmp_path, "triton", "--tp-size", 2, config=config) as served:
        assert_parity(served, ask(served.server, [prompt(12)], 3, prompt_logprobs=True))
        assert count_all_reduces(served.server, prompt(4)) == config["num_hidden_layers"] + 1


@slow
def test_wrong_kernel_is_reported_and_sglangs_operations_serve(tmp_path):
    with emulated(tmp_path, "triton", fault="wrong kernel") as served:
        assert (
            "failed its check on this device (the rotary embedding is off by" in served.server.log
        )
        assert "our Triton kernels" not in served.server.log
        assert_parity(served, ask(served.server, [prompt(12)], 3, prompt_logprobs=True))
