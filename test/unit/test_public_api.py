"""What docs/api.md promises. The files in test/stored came from real runs, and are never edited."""

import inspect
import json
from pathlib import Path

import pytest

import sglang_cohere
from sglang_cohere import ResultError, read_results
from sglang_cohere.evals.random_model import COMMAND_R7B
from sglang_cohere.evals.results import VERSIONS
from support.models import write_config

STORED = Path(__file__).parents[1] / "stored"
# For each file, a path into its records and what lies there.
KNOWN = {
    "gpu-check.v1.json": ((0, "steps", "moe", "figures", "attention backend"), "fa3"),
    "gpu-servers.v1.json": ((0, "engines", "sglang-cohere", "long requests", "ours"), 6),
    "mmlu-answer.v1.jsonl": ((1, "answer"), "B"),
    "mmlu-run.v1.jsonl": ((1, "latency"), 0.087),
    "mmlu-summary.v1.json": ((0, "scores", "overall", "total"), 2),
    "plan.v1.json": ((0, "requests"), 24),
    "quality.v1.json": ((0, "source"), "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "soak.v1.json": ((0, "held_slots"), [0, 0]),
    "speed.v1.json": ((0, "machine", "instruction set"), "avx2"),
    "verify.v1.json": ((0, "checks", 1, "name"), "model list"),
}


def test_public_functions_keep_their_arguments():
    arguments = {"parse_spec": ["config"], "read_config": ["model", "revision"]}
    for name, known in {**arguments, "read_results": ["file"]}.items():
        assert list(inspect.signature(getattr(sglang_cohere, name)).parameters) == known
    assert issubclass(sglang_cohere.ConfigError, ValueError)
    assert issubclass(ResultError, ValueError)


def test_spec_has_its_documented_fields(tmp_path):
    folder = write_config(tmp_path, COMMAND_R7B)
    spec = sglang_cohere.parse_spec(sglang_cohere.read_config(str(folder)))
    assert isinstance(spec, sglang_cohere.ModelSpec)
    assert (spec.vocab_size, spec.hidden_size) == (256000, 4096)
    assert (spec.heads, spec.kv_heads, spec.head_dim) == (32, 8, 128)
    assert (spec.window, spec.context_length) == (4096, COMMAND_R7B["max_position_embeddings"])
    assert spec.layer_pattern == "8 x (3 sliding, 1 global)"
    assert [(one.window, one.rotary) for one in spec.layers[2:4]] == [(4096, True), (None, False)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("", None),
        ("config.json", b"[]"),
        ("config.json", b'{"a": "\xe9"}'),
        ("model.gguf", None),
        ("model.gguf", b""),
        ("model.gguf", b"GGUF\x03"),
        ("m-00001-of-00002.gguf", b"GGUF"),
        ("a" * 300, None),
        ("a\0b", None),
    ],
    ids=repr,
)
def test_read_config_raises_only_config_error(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(sglang_cohere.ConfigError, match=tmp_path.name[:20]):
        sglang_cohere.read_config(str(tmp_path / name))


def test_every_version_of_every_format_has_a_stored_example():
    wanted = {f"{name}.v{n + 1}" for name, last in VERSIONS.items() for n in range(last)}
    assert {Path(name).stem for name in KNOWN} == wanted


@pytest.mark.parametrize("name", KNOWN)
def test_stored_example_opens_whole(name):
    found = read_results(STORED / name)
    (path, value) = KNOWN[name]
    text = (STORED / name).read_text()
    assert found == list(map(json.loads, text.splitlines() if name.endswith("l") else [text]))
    assert {f"{record['format']}.v{record['version']}" for record in found} == {Path(name).stem}
    for key in path:
        found = found[key]
    assert found == value


@pytest.mark.parametrize("name", ["plan.v1.json", "mmlu-run.v1.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_result_that_windows_saved_reads_the_same(tmp_path, name, encoding):
    text = (STORED / name).read_text().replace("\n", "\r\n")
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_results(tmp_path / name) == read_results(STORED / name)


def test_line_from_sglangs_own_script_is_read(tmp_path):
    (file := tmp_path / "result.jsonl").write_text('{"task": "mmlu", "accuracy": 0.661}\n')
    assert [(row["format"], row["accuracy"]) for row in read_results(file)] == [("mmlu-run", 0.661)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "plan", "version": 99}', "version 99 of the plan format.*Upgrade"),
        ('{"format": "plan"}', "not a result of sglang-cohere"),
        ("[1]", "not a result of sglang-cohere"),
        ('{"format": "pl', "not JSON"),
    ],
)
def test_newer_or_foreign_file_is_refused(tmp_path, text, message):
    (file := tmp_path / "result.json").write_text(text)
    with pytest.raises(ResultError, match=message):
        read_results(file)
