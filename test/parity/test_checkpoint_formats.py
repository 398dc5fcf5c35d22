"""Quantised checkpoints through the stock launcher, against transformers on their values."""

import contextlib
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import StartError, serve
from support.checkpoints.exported import run_exporters
from support.checkpoints.gguf_models import (
    PACKAGE_TYPES,
    quantise_with_llama_cpp,
    write_gguf,
    write_values,
)
from support.hub import REPOSITORY, serving_repository
from support.models import BLOCKY, BLOCKY_COMMAND_R, WINDOW, soften, write_model
from support.parity import BFLOAT16_MEAN_ERROR, INT4_MEAN_ERROR, ask, errors, prompt
from support.servers import CHUNK

slow = pytest.mark.slow


def assert_close_to_its_values(server, values, window=WINDOW):
    """The weights are exact, so the bound is that of any bfloat16 model."""
    replies = ask(server, [prompt(40), prompt(70)], prompt_logprobs=True)
    replies += ask(server, [prompt(40) + prompt(9)], 4)
    error = errors(Reference(values), replies).mean()
    print(f"{values.name}: mean error {error:.4f}")
    assert error < BFLOAT16_MEAN_ERROR
    if window:
        assert (
            errors(Reference(values, sliding_window=window - 1), replies).mean()
            > BFLOAT16_MEAN_ERROR
        )


@contextlib.contextmanager
def serving_file(file, tmp_path, *flags, **env):
    env["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    with serve(file, "--chunked-prefill-size", CHUNK, *flags, env=env) as server:
        yield server


def test_bare_split_gguf_of_every_block_type_serves_text_and_chat(tmp_path):
    source = write_model(tmp_path / "source", BLOCKY, soften)
    file = write_gguf(
        source,
        tmp_path / "my model.gguf",
        ["Q5_1", "F16", *PACKAGE_TYPES, "BF16"],
        lambda writer: writer.add_chat_template("{{ bos_token }}<{{ messages[0].content }}>"),
        split_max_tensors=20,
    )
    (tmp_path / "mmproj-F16.gguf").touch()
    with serving_file(file, tmp_path) as server:
        assert "packed matrices as the GGUF checkpoint has them" in server.log
        assert "widened without loss" not in server.log
        assert "Images are off" in server.log
        assert server.get("/v1/models")["data"][0]["id"] == str(file)
        assert_close_to_its_values(server, write_values(file, source, tmp_path / "values"))
        chat = {"model": "x", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert server.post("/v1/chat/completions", chat)["usage"]["prompt_tokens"] == 5
        assert server.generate("Hi", 1)["meta_info"]["prompt_tokens"] == 3


@pytest.mark.parametrize(
    "name", [":Q8_0", pytest.param("/small/m-Q8_0-00002-of-00003.gguf", marks=slow)]
)
def test_hub_reference_to_a_split_file_is_served(tmp_path, name):
    source = write_model(tmp_path / "source", BLOCKY, soften)
    (folder := tmp_path / "remote" / "small").mkdir(parents=True)
    file = write_gguf(source, folder / "m-Q8_0.gguf", ["Q8_0"], split_max_tensors=13)
    with (
        serving_repository(folder.parent, gguf={"architecture": "cohere2"}) as hub,
        serving_file(
            REPOSITORY + name, tmp_path, HF_ENDPOINT=hub, HF_HUB_CACHE=str(tmp_path / "hub")
        ) as server,
    ):
        assert_close_to_its_values(server, write_values(file, source, tmp_path / "values"))


@slow
@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (BLOCKY, "Q4_K_M"),
        (BLOCKY, "Q2_K"),
        (BLOCKY, "IQ2_M"),
        (BLOCKY, "IQ3_XXS"),
        (BLOCKY_COMMAND_R, "Q5_K_M"),
        (BLOCKY_COMMAND_R, "F16"),
    ],
)
def test_gguf_of_llama_cpp_matches_its_values(tmp_path, config, kind):
    source = write_model(tmp_path / "source", config, soften)
    file = write_gguf(source, tmp_path / "f16.gguf")
    if kind != "F16":
        file = quantise_with_llama_cpp(file, tmp_path / "m.gguf", kind)
    with serving_file(file, tmp_path) as server:
        values = write_values(file, source, tmp_path / kind)
        assert_close_to_its_values(server, values, WINDOW if config is BLOCKY else None)


@pytest.mark.parametrize(
    ("recipe", "ranks"),
    [
        ("gptq-4-act-order", 2),
        pytest.param("gptq-8-per-channel", 1, marks=slow),
        ("awq", 1),
        ("ct-w4a16", 1),
        pytest.param("ct-w8a8", 1, marks=slow),
        ("ct-nvfp4", 1),
        ("ct-mxfp4", 1),
        pytest.param("ct-mxfp8", 1, marks=slow),
        ("fp8-block", 1),
        pytest.param("modelopt-fp8", 1, marks=slow),
        pytest.param("modelopt-nvfp4", 1, marks=slow),
        ("mlx-4", 1),
        pytest.param("mlx-8", 1, marks=slow),
        ("mlx-mxfp4", 1),
        pytest.param("mlx-mxfp8", 1, marks=slow),
        pytest.param("mlx-nvfp4", 1, marks=slow),
        ("bnb-nf4", 1),
        pytest.param("bnb-int8", 1, marks=slow),
    ],
)
def test_checkpoint_of_its_own_tool_matches_its_values(exported, recipe, ranks):
    with serve(exported / recipe, *["--tp-size", ranks] * (ranks > 1)) as server:
        assert_close_to_its_values(server, exported / f"{recipe}-values")


@slow
def test_flag_rounds_the_head_that_a_checkpoint_left_in_16_bits(exported):
    with serve(exported / "ct-w8a16", "--quantization", "int8") as server:
        assert "checkpoint has them, the others in int8" in server.log
        assert_close_to_its_values(server, exported / "ct-w8a16-values")


@slow
def test_int4_calibrates_through_a_checkpoints_own_layers_and_survives_an_update(exported):
    with serve(exported / "awq", "--quantization", "int4", is_admin=True) as server:
        first = ask(server, [prompt(40)], prompt_logprobs=True)
        update = {"model_path": str(exported / "awq")}
        assert server.post("/update_weights_from_disk", update)["success"]
        second = ask(server, [prompt(40)], prompt_logprobs=True)
    assert first[0]["input_top_logprobs"] == second[0]["input_top_logprobs"]
    error = errors(Reference(exported / "awq-values"), first).mean()
    assert BFLOAT16_MEAN_ERROR < error < INT4_MEAN_ERROR


def with_fp8_cache(reference, dtype, scales):
    """transformers, with keys and values rounded where a cache would hold them."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def attend(module, query, key, value, *arguments, **options):
        most = torch.finfo(dtype).max
        key, value = (
            (x / scale).clamp(-most, most).to(dtype).float() * scale
            for x, scale in zip((key, value), scales, strict=True)
        )
        return sdpa_attention_forward(module, query, key, value, *arguments, **options)

    AttentionInterface.register(name := f"fp8{dtype}{scales}", attend)
    AttentionMaskInterface.register(name, sdpa_mask)
    reference.model.config._attn_implementation = name
    return reference


@pytest.mark.parametrize(
    ("name", "values", "flag", "dtype", "scales"),
    [
        ("ct-fp8", "ct-fp8-values", "fp8_e4m3", torch.float8_e4m3fn, (0.030029297, 0.020019531)),
        ("source", "source", "fp8_e5m2", torch.float8_e5m2, (1, 1)),
    ],
)
def test_fp8_cache_takes_a_byte_a_value_and_uses_the_scales(
    exported, name, values, flag, dtype, scales
):
    flags = ["--kv-cache-dtype", flag, "--dtype", "float32", "--max-total-tokens", 2**18]
    with serve(exported / name, *flags) as server:
        usage = server.memory_usage()
        replies = ask(server, [prompt(40), prompt(70)], prompt_logprobs=True)
    slots = usage["token_capacity"] + 3 * usage["token_capacity_swa"]
    assert usage["kvcache"] == pytest.approx(slots * 2 * 2 * 64 / 2**30, rel=0.02)
    right, wrong = (
        errors(with_fp8_cache(Reference(exported / values), dtype, used), replies).median()
        for used in (scales, [1.3 * scale for scale in scales])
    )
    print(f"{flag}: median error {right:.4f}, and {wrong:.4f} with other scales")
    assert right < wrong / 2


def test_int8_cache_takes_a_byte_a_value_and_is_close_to_the_reference(exported):
    flags = ["--kv-cache-dtype", "int8", "--dtype", "float32", "--max-total-tokens", 2**18]
    with serve(exported / "source", *flags) as server:
        usage = server.memory_usage()
        replies = ask(server, [prompt(40), prompt(70)], prompt_logprobs=True)
    slots = usage["token_capacity"] + 3 * usage["token_capacity_swa"]
    assert usage["kvcache"] == pytest.approx(slots * 2 * 2 * 64 / 2**30, rel=0.02)
    assert 1e-4 < errors(Reference(exported / "source"), replies).mean() < BFLOAT16_MEAN_ERROR


@slow
def test_bias_that_is_not_zero_stops_the_start(exported, tmp_path):
    folder = shutil.copytree(exported / "gptq-4", tmp_path / "model")
    tensors = load_file(file := folder / "model-00003.safetensors")
    name = next(name for name in tensors if name.endswith(".bias"))
    save_file({key: value + (key == name) for key, value in tensors.items()}, file)
    with pytest.raises(StartError, match=f"GPTQ.*{name}, a bias that is not zero"), serve(folder):
        pass


def test_cut_off_shard_stops_the_start(exported, tmp_path):
    file = shutil.copytree(exported / "awq", tmp_path / "model") / "model-00002.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartError, match=f"{file} of this AWQ .* cut off"), serve(file.parent):
        pass


@slow
@pytest.mark.parametrize("recipe", ["Q4_K_M", "mlx-4", "ct-w4a16", "bnb-nf4"])
def test_quantised_twin_gives_sensible_text(twin, tmp_path, recipe):
    if recipe == "Q4_K_M":
        plain = write_gguf(twin, tmp_path / "f16.gguf")
        path = quantise_with_llama_cpp(plain, tmp_path / "m.gguf", recipe)
    else:
        path = run_exporters(twin, tmp_path, recipe, "--no-values") / recipe
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": "twin", "messages": question, "temperature": 0, "max_tokens": 24}
    with serving_file(path, tmp_path, "--max-total-tokens", 9000) as server:
        text = server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]
    shutil.rmtree(tmp_path)  # Gigabytes.
    print(f"{recipe}: {text!r}")
    assert "Paris" in text
