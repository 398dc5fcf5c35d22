"""PEFT's adapters through the stock launcher, against transformers on PEFT's merged weights."""

import base64
import json
import pickle
import shutil

import pytest
from safetensors.torch import load_file

from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import StartError
from support.checkpoints.exported import make_adapters, run_exporters
from support.emulated_gpu import assert_real_loop, emulating
from support.models import BLOCKY, COMMAND_R, GPU_SHAPED, MOE, soften, write_config, write_model
from support.parity import INT4_MEAN_ERROR, ask, assert_parity, errors, prompt
from support.servers import lora_flags, serving

NAMES = ["everything", None, "halves", "head", "everything"]
PATTERN = r".*(_proj|embed_tokens|lm_head)"


def reference_for(served, name):
    return Reference(served.path / f"{name}-merged") if name else served.reference


def ask_with(served, names, **options):
    prompts = [prompt(11 + 9 * index) for index in range(len(names))]
    return ask(served.server, prompts, 6, lora_path=names, **options)


def assert_each_equals_its_merged_weights(served, names=NAMES, **options):
    for name, reply in zip(names, ask_with(served, names, **options), strict=True):
        assert_parity(served, [reply], reference_for(served, name))
        if name:
            assert errors(served.reference, [reply]).mean() > 0.1


@pytest.mark.parametrize("prompt_logprobs", [False, True])
def test_adapters_in_one_batch_each_equal_their_merged_weights(staged, prompt_logprobs):
    assert_each_equals_its_merged_weights(staged, prompt_logprobs=prompt_logprobs)


def test_adapter_is_loaded_into_a_used_slot_and_unloaded(staged):
    assert_each_equals_its_merged_weights(staged, ["everything", "head", "halves", None])
    adapter = {"lora_name": "embedding", "lora_path": str(staged.path / "embedding")}
    assert staged.server.post("/load_lora_adapter", adapter)["success"]
    # Only the slot that held the head's adapter is free for it.
    assert_each_equals_its_merged_weights(staged, [None, "everything", "halves"])
    assert_each_equals_its_merged_weights(staged, ["embedding"])
    assert staged.server.post("/unload_lora_adapter", {"lora_name": "embedding"})["success"]
    assert_each_equals_its_merged_weights(staged, [None])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"r": 2}, "has shape.*another model"), ({"alpha_pattern": {"v_proj": 9}}, "alpha_pattern")],
)
def test_adapter_that_does_not_fit_gets_a_400_and_the_server_carries_on(
    staged, tmp_path, change, message
):
    file = shutil.copytree(staged.path / "halves", tmp_path / "bad") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(RequestError, match=f"400.*{message}"):
        staged.server.post("/load_lora_adapter", {"lora_name": "x", "lora_path": str(file.parent)})
    assert_each_equals_its_merged_weights(staged, ["halves"])


def with_targets(source, folder, targets):
    file = shutil.copytree(source, folder) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_modules": targets}))
    return folder


@pytest.mark.parametrize(
    ("name", "targets"),
    [("halves", r".*\.(v|up)_proj"), ("halves", "all-linear"), ("everything", PATTERN)],
)
def test_adapter_whose_targets_are_a_pattern_loads(staged, tmp_path, name, targets):
    folder = with_targets(staged.path / name, tmp_path / "own", targets)
    staged.server.post("/load_lora_adapter", {"lora_name": "own", "lora_path": str(folder)})
    replies = ask_with(staged, ["own"])
    staged.server.post("/unload_lora_adapter", {"lora_name": "own"})
    assert_parity(staged, replies, reference_for(staged, name))


def test_gguf_adapter_gets_a_400_that_says_what_loads(staged, tmp_path):
    (file := tmp_path / "tuned.gguf").write_bytes(b"GGUF")
    with pytest.raises(RequestError, match=r"400.*Only PEFT adapters load"):
        staged.server.post("/load_lora_adapter", {"lora_name": "x", "lora_path": str(file)})


@pytest.mark.slow
def test_gguf_adapter_stops_the_start_before_the_weights_load(tmp_path):
    (file := tmp_path / "tuned.gguf").write_bytes(b"GGUF")
    path = write_config(tmp_path / "model", SMALL)
    refusal = pytest.raises(StartError, match="Only PEFT adapters load")
    with refusal, serving(path, "float32", "--lora-paths", f"own={file}"):
        pass


@pytest.mark.slow
def test_adapter_whose_targets_are_a_pattern_loads_at_the_start_and_from_tensors(tmp_path):
    path = make_adapters(write_model(tmp_path / "model", SMALL))
    folder = with_targets(path / "everything", tmp_path / "own", PATTERN)
    config = json.loads((path / "halves" / "adapter_config.json").read_text())
    tensors = load_file(path / "halves" / "adapter_model.safetensors")
    body = {"lora_name": "halves", "config_dict": config | {"target_modules": r".*\.(v|up)_proj"}}
    body["serialized_named_tensors"] = [base64.b64encode(pickle.dumps(tensors)).decode()]
    with serving(path, "float32", "--lora-paths", f"everything={folder}") as served:
        served.server.post("/load_lora_adapter_from_tensors", body)
        assert_each_equals_its_merged_weights(served, ["everything", "halves"])


@pytest.mark.slow
def test_prefix_cache_and_drafts_tell_adapters_apart_in_bfloat16(tmp_path):
    path = make_adapters(write_model(tmp_path, SMALL, soften))
    with serving(path, "bfloat16", *lora_flags(path), "--speculative-algorithm", "NGRAM") as served:
        for name in (None, "everything", "halves", "everything"):
            replies = ask(served.server, [prompt(9) * 4], lora_path=[name])
            assert_parity(served, replies, reference_for(served, name))
        assert replies[0]["cached_tokens"] > 0


@pytest.mark.slow
def test_adapters_on_two_ranks_with_one_kv_head_and_an_untied_head(tmp_path):
    path = make_adapters(write_model(tmp_path, {**COMMAND_R, "num_key_value_heads": 1}))
    with serving(path, "float32", *lora_flags(path), "--tp-size", 2) as served:
        assert_each_equals_its_merged_weights(served)


@pytest.mark.slow
def test_adapters_over_a_quantised_checkpoint_with_a_quantised_tied_head(tmp_path):
    run_exporters(write_model(tmp_path / "source", BLOCKY, soften), tmp_path, "mlx-4")
    values = make_adapters(tmp_path / "mlx-4-values")
    with serving(tmp_path / "mlx-4", "bfloat16", *lora_flags(values)) as served:
        served.path = values
        assert_each_equals_its_merged_weights(served, prompt_logprobs=True)


@pytest.mark.slow
def test_adapter_over_int4(tmp_path):
    path = make_adapters(write_model(tmp_path, SMALL, soften))
    with serving(path, "bfloat16", *lora_flags(path), "--quantization", "int4") as served:
        replies = ask_with(served, ["everything"], prompt_logprobs=True)
    error = errors(reference_for(served, "everything"), replies).mean()
    assert error < INT4_MEAN_ERROR < errors(served.reference, replies).mean()


def test_adapters_wrap_the_plain_block_between_our_triton_kernels(tmp_path):
    path = make_adapters(write_model(tmp_path / "model", GPU_SHAPED))
    flags = [*lora_flags(path), "--attention-backend", "fa3", "--skip-server-warmup"]
    flags += ["--chunked-prefill-size", 32]
    with serving(path, "float32", *flags, env=emulating()) as served:
        assert "our Triton kernels; SGLang's products" in served.server.log
        assert_each_equals_its_merged_weights(served, NAMES[:2])
        assert_each_equals_its_merged_weights(served, NAMES[2:4])
        assert_real_loop(served.server, "Prefill", "Decode")


def test_all_target_modules_of_an_moe_model_leave_out_its_experts(tmp_path):
    path = write_model(tmp_path, MOE)
    flags = ["--enable-lora", "--max-lora-rank", 4, "--lora-target-modules", "all"]
    with serving(path, "float32", *flags, "--attention-backend", "torch_native") as served:
        assert "['embed_tokens', 'lm_head', 'o_proj', 'qkv_proj']" in served.server.log
        assert_parity(served, ask(served.server, [prompt(12)], 2))
