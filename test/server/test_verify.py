"""`sglang-cohere verify`, on right servers and on wrong ones."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from sglang_cohere.cli.main import run
from sglang_cohere.evals.random_model import SMALL, write_byte_tokenizer
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import write_twin
from sglang_cohere.spec.text import _every
from support.emulated_gpu import emulating
from support.models import GPU_SHAPED, WINDOW, without, write_config, write_llama, write_model

slow = pytest.mark.slow


@pytest.fixture
def verify(tmp_path, capsys):
    def verify(*flags):
        code = run(["verify", "--output", str(tmp_path / "out" / "v.json"), *map(str, flags)])
        report = json.loads((tmp_path / "out" / "v.json").read_text())
        print(text := capsys.readouterr().out)
        assert code == (0 if report["passed"] else 1)
        return {check["name"]: check["result"] for check in report["checks"]}, text

    return verify


def failed(results):
    return {name for name, result in results.items() if result == "failed"}


def test_right_server_passes_every_row(plain, verify):
    results, text = verify("--url", plain.server.url, "--skip", "retrieval")
    assert list(results.values()) == ["passed"] * 13
    assert text.count("Passed.") == 1


def test_vision_model_with_experts_passes_with_a_row_for_an_image(seeing, verify):
    results, _ = verify("--url", seeing.server.url, "--skip", "retrieval", "smoke")
    assert "image" in results
    assert set(results.values()) == {"passed"}


@pytest.mark.parametrize(
    ("window", "cause"), [(WINDOW + 1, "is one key short"), (WINDOW - 1, "is one key too long")]
)
def test_server_whose_window_is_not_the_checkpoints_fails(plain, verify, tmp_path, window, cause):
    file = shutil.copytree(plain.path, tmp_path / "meant") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"sliding_window": window}))
    flags = ["--reference", file.parent, "--skip", "retrieval", "smoke"]
    results, text = verify("--url", plain.server.url, *flags)
    assert results["prefill before the window"] == "passed"
    assert {"prefill at the window", "decode past the window"} <= failed(results)
    assert f"Likely cause: the window {cause} in prefill" in text


def test_config_that_our_parser_misreads_fails(verify, tmp_path, monkeypatch):
    """The server gets the period that the parser here is made to find. The file has another."""
    path = write_model(tmp_path / "model", {**SMALL, "sliding_window_pattern": 2})
    with serve(path, "--dtype", "float32") as server:
        write_config(path, {**without(SMALL, "sliding_window_pattern"), "layer_switch": 3})
        monkeypatch.setattr("sglang_cohere.spec.text._every", lambda _, n: _every(2, n))
        results, _ = verify("--url", server.url, "--skip", "retrieval", "smoke")
    assert "decode past the window" in failed(results)


def test_old_style_config_passes_with_no_help_from_our_parser(tight, verify, monkeypatch):
    monkeypatch.delattr("sglang_cohere.spec.text.ModelSpec")
    results, _ = verify("--url", tight.server.url, "--skip", "retrieval", "smoke")
    assert set(results.values()) == {"passed"}


def test_lean_twin_is_compared_with_its_source(verify, tmp_path):
    write_byte_tokenizer(source := write_llama(tmp_path / "llama"), 300)
    write_twin(source, tmp_path / "twin", lean=True)
    flags = ["--dtype", "float32", "--skip", "retrieval", "smoke"]
    results, text = verify("--model-path", tmp_path / "twin", *flags)
    assert set(results.values()) == {"passed"}
    assert "at most 0.001" in text


def test_model_that_cannot_read_fails_retrieval_with_a_heat_map(plain, verify, tmp_path):
    results, text = verify("--url", plain.server.url, "--skip", "logprobs", "smoke")
    assert failed(results) == {"retrieval"}
    assert text.count("LOST") == 5
    picture = ElementTree.parse(tmp_path / "out" / "v-retrieval.svg")
    assert list(picture.getroot().itertext()).count("lost") == 5


def test_server_that_is_not_there_fails(verify, plain):
    results, _ = verify("--url", f"{plain.server.url}/nothing")
    assert failed(results) == {"requests"}


@slow
def test_small_model_passes_with_the_users_flags_and_key(verify):
    results, text = verify("--api-key", "secret", "--chunked-prefill-size", 32, "--tp-size", 2)
    assert "tp_size 2" in text
    assert not failed(results)
    assert list(results.values()).count("passed") == 13


@slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("no window in decode", "is ignored"), ("short window in decode", "is one key short")],
)
def test_backend_that_is_wrong_only_in_decode_is_named(verify, tmp_path, monkeypatch, fault, cause):
    for name, value in emulating(fault).items():
        monkeypatch.setenv(name, value)
    flags = ["--attention-backend", "triton", "--dtype", "float32", "--skip-server-warmup"]
    path = write_model(tmp_path / "model", GPU_SHAPED)
    results, text = verify("--model-path", path, *flags, "--skip", "smoke", "retrieval")
    assert failed(results) == {"decode at the window", "decode past the window"}
    assert f"Likely cause: the window {cause} in decode" in text


@slow
def test_twin_passes_and_finds_its_facts(twin, verify):
    results, text = verify("--model-path", twin, "--max-length", 600, "--skip", "logprobs")
    assert not failed(results)
    assert text.count("found") > 9
