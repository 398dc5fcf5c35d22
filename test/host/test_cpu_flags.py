import pytest

from sglang_cohere import parse_spec
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import StartError, serve
from support.host.resolving import resolve
from support.models import write_config, write_model

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
NGRAM = ["--speculative-algorithm", "NGRAM"]
TRANSFORMERS = ["--model-impl", "transformers"]


def quantised(**settings):
    return {**SMALL, "quantization_config": settings}


FP8 = quantised(quant_method="fp8", activation_scheme="dynamic")


def test_settings_beside_the_config_count_as_windows_saves_them(tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"bits": 4,\r\n"group_size": 32}', "utf-8-sig")
    settings = resolve(write_config(tmp_path, SMALL))["stored_quantization"]
    assert settings == {"quant_method": "gptq", "bits": 4, "group_size": 32}


def test_quantization_flag_reaches_the_model(tmp_path):
    resolved = resolve(write_config(tmp_path, SMALL), "--quantization", "int8")
    assert resolved["rounding"] == "int8"


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (LLAMA, ["--quantization", "int4"], "Cohere's models only"),
        (FP8, ["--quantization", "awq"], "contradicts this FP8 checkpoint"),
        (FP8, ["--attention-backend", "torch_native"], "FP8 checkpoint needs the cohere_cpu"),
        (quantised(quant_method="hqq"), [], "quantised with hqq, which a CPU does not run"),
        (quantised(quant_method="awq", bits=4, version="gemv"), [], "AWQ.*version is 'gemv'"),
        (SMALL, ["--quantization", "int4", *TRANSFORMERS], "no --quantization int4. Drop --model"),
        (FP8, TRANSFORMERS, "cannot read this FP8 checkpoint. Drop --model-impl"),
        (SMALL, ["--weight-cache-mode", "daemon"], "Drop --weight-cache-mode"),
        (SMALL, ["--quantization", "fp8"], "--quantization int8, int5 or int4"),
        (SMALL, ["--quantization", "int8", "--attention-backend", "triton"], "only on a CPU"),
        (
            SMALL,
            [*NGRAM, "--page-size", 4, "--speculative-ngram-max-bfs-breadth", 1],
            "--page-size",
        ),
    ],
)
def test_what_the_cpu_cannot_do_is_refused_with_the_remedy(tmp_path, config, flags, message):
    with pytest.raises(ValueError, match=message):
        resolve(write_config(tmp_path, config), *flags)


@pytest.mark.parametrize(
    "flag",
    [
        "--device cuda",
        "--disaggregation-mode decode",
        "--disaggregation-mode prefill",
        "--enable-forward-pass-metrics",
        "--enable-hierarchical-cache",
        "--enable-memory-saver",
        "--enable-return-routed-experts",
        "--kv-canary log",
        "--load-format layered",
        "--use-ray",
    ],
)
def test_flag_that_would_reach_for_a_gpu_is_refused_by_name(tmp_path, flag):
    with pytest.raises(ValueError, match=f"^{flag} needs a GPU"):
        resolve(write_config(tmp_path, SMALL), *flag.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--attention-backend triton", "triton attention backend needs a GPU"),
        ("--prefill-attention-backend torch_native", "both prefill and decode, or neither"),
        ("--load-format presharded --quantization int8", "keeps no quantised weights"),
        ("--enable-deterministic-inference --model-impl transformers", "seed works without it"),
    ],
)
def test_launch_that_would_fail_later_stops_before_any_process_starts(tmp_path, flags, message):
    with (
        pytest.raises(StartError, match=message),
        serve(write_model(tmp_path, SMALL), *flags.split()),
    ):
        pass


def test_text_model_with_an_empty_vision_config_stays_a_text_model(tmp_path):
    resolved = resolve(write_config(tmp_path, {**FP8, "vision_config": {}}))
    assert resolved["stored_quantization"]["quant_method"] == "fp8"
    assert resolved["sliding_layers"] == [0, 1, 2]


def test_empty_text_config_is_never_read_as_the_defaults(tmp_path):
    config = {**SMALL, "text_config": {}}
    assert parse_spec(config) == parse_spec(SMALL)
    assert resolve(write_config(tmp_path, config))["sliding_layers"] == [0, 1, 2]
