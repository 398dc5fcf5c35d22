"""The MoE model through the stock launcher, against transformers."""

import pytest
import torch

from harness.gpu.collectives import count_all_reduces
from harness.peers.gguf_files import ensure_gguf
from harness.peers.llama import LlamaEngine
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import serve
from support.checkpoints.rearranged import with_experts
from support.emulated_gpu import assert_real_loop, emulating
from support.models import BLOCKY_MOE, GPU_SHAPED, MOE, NORTH, WINDOW, soften, without, write_model
from support.parity import (
    BFLOAT16_MEAN_ERROR,
    INT4_MEAN_ERROR,
    INT8_MEAN_ERROR,
    ask,
    assert_matches,
    assert_parity,
    errors,
    prompt,
)
from support.servers import CHUNK, serving

slow = pytest.mark.slow

RULES = {
    "North": NORTH,
    "softmax, summed": {
        **MOE,
        "expert_selection_fn": "softmax",
        "norm_topk_prob": False,
        "shared_expert_combination_strategy": "sum",
    },
    "listed dense layers": {
        **without(NORTH, "first_k_dense_replace"),
        "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
        "prefix_dense_sliding_window_pattern": 2,
        "sliding_window_pattern": 3,
    },
}


def median_error(served, reference=None):
    """Any rounding sends a few tokens to other experts, and those differ widely."""
    replies = ask(served.server, [prompt(40), prompt(130)], prompt_logprobs=True)
    found = errors(reference or served.reference, replies)
    print(f"median error {found.median():.3f}, mean {found.mean():.3f}")
    return found.median()


@pytest.mark.parametrize("rule", ["North", *(pytest.param(r, marks=slow) for r in list(RULES)[1:])])
def test_each_rule_matches_past_the_window_and_fails_off_by_one(tmp_path, rule):
    path = write_model(tmp_path, RULES[rule])
    with serving(path, "float32", "--chunked-prefill-size", 4 * CHUNK) as served:
        assert "models.cohere2.Cohere2MoeForCausalLM" in served.server.log
        assert_matches(served)
        replies = ask(served.server, [prompt(40)])
    assert errors(served.reference_with(sliding_window=WINDOW - 1), replies).max() > 0.1


@pytest.mark.parametrize(
    ("flags", "bound"),
    [
        pytest.param([], BFLOAT16_MEAN_ERROR, marks=slow),
        pytest.param(["--quantization", "int8"], INT8_MEAN_ERROR, marks=slow),
        (["--quantization", "int4"], INT4_MEAN_ERROR),
    ],
    ids=["bf16", "int8", "int4"],
)
def test_narrow_weights_stay_close(tmp_path, flags, bound):
    config = {**NORTH, "num_shared_experts": 1}
    with serving(write_model(tmp_path, config, soften), "bfloat16", *flags) as served:
        assert median_error(served) < bound


@pytest.mark.parametrize("groups", [1, 2], ids=["tensor parallel", "expert parallel"])
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=slow), "emulated gpu"])
def test_two_ranks_match_with_one_all_reduce_a_layer(tmp_path, device, groups):
    config = (MOE, NORTH)[groups - 1]
    flags = ["--tp-size", 2, "--ep-size", groups]
    env = None
    if device != "cpu":
        shapes = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
        config = config | {key: GPU_SHAPED[key] for key in shapes}
        env = emulating()
        flags += ["--attention-backend", "triton", "--skip-server-warmup"]
    with serving(write_model(tmp_path / "model", config), "float32", *flags, env=env) as served:
        assert_parity(served, ask(served.server, [prompt(14)], 3, prompt_logprobs=True))
        assert_parity(served, ask(served.server, [prompt(9), prompt(5)], 1))
        assert count_all_reduces(served.server, prompt(4)) == config["num_hidden_layers"] + 1
        if env:
            assert_real_loop(served.server, "Prefill", "Decode")


@slow
@pytest.mark.parametrize(
    "recipe", ["gptq-4-act-order", "awq", "ct-nvfp4", "ct-fp8", "mlx-4", "bnb-nf4"]
)
def test_quantised_experts_match_their_values(exported, tmp_path, recipe):
    path = with_experts(exported / recipe, tmp_path / "model")
    values = with_experts(exported / f"{recipe}-values", tmp_path / "values")
    with serving(path, "bfloat16") as served:
        assert median_error(served, Reference(values)) < BFLOAT16_MEAN_ERROR


@slow
def test_gguf_file_gives_what_it_gives_in_llama_cpp(tmp_path, monkeypatch):
    pytest.importorskip("llama_cpp", reason="llama.cpp is not built")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = write_model(tmp_path / "model", BLOCKY_MOE, soften)
    file = ensure_gguf(path, "Q8_0")
    tokens = prompt(40)
    theirs = torch.from_numpy(LlamaEngine(str(file), 1, 512).logits(tokens)).log_softmax(1)
    # The file states the window as llama.cpp counts it.
    flags = [
        "--tokenizer-path",
        path,
        "--json-model-override-args",
        f'{{"sliding_window": {WINDOW}}}',
    ]
    with serve(file, *flags) as server:
        (reply,) = ask(server, [tokens], 1, prompt_logprobs=True)
    rows = zip(reply["input_top_logprobs"][1:], theirs, strict=False)
    found = torch.tensor([abs(ours - row[token]) for top, row in rows for ours, token, _ in top])
    assert found.median() < INT8_MEAN_ERROR
