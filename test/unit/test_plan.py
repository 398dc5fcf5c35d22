import json
from importlib.metadata import version

import psutil
import pytest

from sglang_cohere.cli.main import run
from sglang_cohere.evals.random_model import COMMAND_R7B, SMALL
from sglang_cohere.evals.random_vision import COMMAND_A_TOWER, vision_config
from sglang_cohere.sizing.machine import Machine
from support.host.resolving import in_fresh_process, sglangs_fraction
from support.models import COMMAND_A, COMMAND_R, write_config

BY_32 = {"num_bits": 4, "group_size": 32}
VISION = vision_config("cohere2_vision", COMMAND_R7B, COMMAND_A_TOWER, 36864)


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(config, *flags):
        run(["plan", str(write_config(tmp_path, config)), "--json", *map(str, flags)])
        return json.loads(capsys.readouterr().out)

    return plan


def test_weights_are_command_as_published_111_billion(plan):
    found = plan(COMMAND_A, "--devices", 4, "--memory", 80, "--length", 32768)
    assert 4 * found["weight_bytes"] / 2 == pytest.approx(111e9, rel=0.005)
    assert found["flags"][2:4] == ["--tp-size", "4"]


def test_plan_fills_the_memory_and_one_more_request_would_not_fit(plan):
    found = plan(COMMAND_R7B, "--memory", 80, "--length", 32768)
    spare = found["device_bytes"] - sum(found[f"{k}_bytes"] for k in ("weight", "kv", "reserved"))
    assert 0 <= spare < found["kv_bytes"] / found["requests"]
    # 32 layers of 8 heads of 128, with a key and a value of two bytes each.
    assert found["requests_in_a_plain_pool"] == (found["kv_bytes"] + spare) // (32768 * 2**17)
    assert found["flags"][2:4] == ["--context-length", "32768"]


def test_default_holds_as_many_as_the_flags_only_where_the_layers_share_a_budget(plan):
    flags = ["--memory", 80, "--length", 32768]
    found, staged = (
        plan(COMMAND_R7B, *flags),
        plan(COMMAND_R7B, *flags, "--devices", 2, "--pp-size", 2),
    )
    assert (found["requests"], found["requests_in_a_plain_pool"]) == (38, 13)
    assert found["requests_by_default"] == 38
    gain = staged["requests_by_default"] / staged["requests_in_a_plain_pool"]
    assert gain == pytest.approx(1.3, abs=0.05)


def test_model_too_large_says_so_and_exits_with_1(tmp_path, capsys):
    assert run(["plan", str(write_config(tmp_path, COMMAND_A)), "--memory", "80"]) == 1
    assert "Not one request of 131,072 tokens fits" in capsys.readouterr().out


def test_model_alone_is_planned_for_this_machines_memory(plan):
    found = plan(SMALL)
    assert 0 < found["device_bytes"] <= psutil.virtual_memory().total
    assert found["flags"][-2:] == ["--chunked-prefill-size", "512"]


def test_machines_other_gpus_are_used_before_weights_are_rounded(plan, monkeypatch):
    monkeypatch.setattr("sglang_cohere.cli.plan.this_machine", lambda _: Machine(8, 80))
    assert plan(COMMAND_A)["instead"]["flags"][2:5] == ["--tp-size", "4", "--max-running-requests"]


@pytest.mark.parametrize(("memory", "width"), [("16", "int8"), ("12", "int5"), ("9", "int4")])
def test_cpu_that_is_too_small_gets_the_widest_weights_that_fit(tmp_path, capsys, memory, width):
    assert run(["plan", str(write_config(tmp_path, COMMAND_R7B)), "--cpu", "--memory", memory]) == 1
    assert f"--model-path {tmp_path} --quantization {width}" in capsys.readouterr().out


@pytest.mark.parametrize("size", ["24GB", "24 GiB", "24g", "24576MiB"])
def test_memory_may_have_a_unit(plan, size):
    assert plan(COMMAND_R7B, "--memory", size) == plan(COMMAND_R7B, "--memory", 24)


@pytest.mark.parametrize(
    ("name", "model"), [("config.json", "."), ("r7b-config.json", "CHECKPOINT")]
)
def test_config_file_is_not_given_to_the_launcher(tmp_path, monkeypatch, capsys, name, model):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(json.dumps(COMMAND_R7B))
    assert run(["plan", name, "--memory", "24"]) == 0
    assert f"--model-path {model} --" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.125),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"bits": 4, "group_size": 64}, 4.5),
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ({"quant_algo": "NVFP4"}, 4.5),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": BY_32}}}, 4.5),
    ],
)
def test_width_of_a_quantised_checkpoint_comes_from_its_settings(plan, settings, bits):
    found = plan({**COMMAND_R7B, "quantization_config": settings}, "--memory", 80)
    assert found == plan(COMMAND_R7B, "--memory", 80, "--weight-bits", bits)


def test_version_names_the_package_and_sglang(capsys):
    with pytest.raises(SystemExit, match="0"):
        run(["--version"])
    assert capsys.readouterr().out.split()[1::3] == [version("sglang-cohere"), version("sglang")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it_gives_the_same_plan(tmp_path, capsys, encoding):
    outputs = []
    for saved_as in ("utf-8", encoding):
        text = json.dumps(COMMAND_R7B, indent=2).replace("\n", "\r\n")
        (tmp_path / "config.json").write_text(text, saved_as)
        assert run(["plan", str(tmp_path / "config.json"), "--memory", "24"]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (COMMAND_R7B, ["--devices", "3"], "3 does not divide this model's 32 attention heads"),
        (COMMAND_R7B, ["--devices", "4", "--pp-size", "3"], "must divide the 4 devices"),
        (COMMAND_R7B, ["--quantization", "int4"], "int4 with --cpu"),
        ({**COMMAND_R7B, "quantization_config": {"quant_method": "new"}}, [], "--weight-bits"),
        (COMMAND_R, ["--length", "9999"], "exceeds this model's 512 positions"),
    ],
)
def test_impossible_plan_names_the_cause(tmp_path, config, flags, message):
    with pytest.raises(ValueError, match=message):
        run(["plan", str(write_config(tmp_path, config)), "--memory", "80", *flags])


def test_aiter_keeps_every_token_so_it_fits_far_fewer(plan):
    flags = ["--memory", 192, "--length", 32768]
    named = plan(COMMAND_R7B, *flags, "--attention-backend", "aiter")
    assert plan(COMMAND_R7B, *flags)["requests"] == 119
    # Of 138 GiB, a request takes 1.39 with a sliding pool and 4 without.
    assert named["requests"] == 34
    assert "--attention-backend aiter" in " ".join(named["flags"])


@pytest.mark.parametrize(
    ("config", "memory", "backend"),
    [(COMMAND_R7B, 80, "fa3"), (COMMAND_R7B, 192, "aiter"), (VISION, 80, "triton")],
    ids=["text", "aiter", "vision"],
)
def test_reserve_is_what_sglang_holds_back(plan, tmp_path, config, memory, backend):
    found = plan(config, "--memory", memory, "--attention-backend", backend)
    fraction = in_fresh_process(sglangs_fraction, str(tmp_path), memory, found["flags"][2:])
    # The plan adds a gibibyte for the driver.
    assert found["reserved_bytes"] / 2**30 == pytest.approx((1 - fraction) * memory + 1, abs=0.1)
