import csv
import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_cohere import read_results
from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.mmlu import command
from sglang_cohere.evals.mmlu.command import main
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve
from support.chat import KEY
from support.models import write_model

SCRIPT = Path(__file__).parents[2] / "benchmark" / "mmlu" / "bench_sglang.py"


def command_for(server, *flags):
    return list(map(str, [sys.executable, SCRIPT, "--port", urlsplit(server.url).port, *flags]))


def run_script(server, folder, *flags):
    return subprocess.run(command_for(server, *flags), cwd=folder, capture_output=True, text=True)


def write_data(folder, tests=8, padding=""):
    for split, count in (("dev", 5), ("test", tests)):
        (folder / split).mkdir(parents=True)
        for subject in ("anatomy", "astronomy"):
            with (folder / split / f"{subject}_{split}.csv").open("w", newline="") as file:
                rows = (
                    [f"{split} {n}?{padding}", "None", 1, 2, 3, "ABCD"[n % 4]] for n in range(count)
                )
                csv.writer(file).writerows(rows)
    return folder


def test_script_reports_like_sglang_and_repeats_itself(plain, tmp_path):
    data = write_data(tmp_path / "data")
    runs = []
    for name in ("first.jsonl", "second.jsonl"):
        plain.server.flush_cache()
        run = run_script(plain.server, tmp_path, "--data_dir", data, "--raw-result-file", name)
        assert run.returncode == 0, run.stderr
        runs.append([json.loads(line) for line in (tmp_path / name).read_text().splitlines()])

    assert runs[0] == runs[1]
    assert runs[0][0]["prompt"].endswith("test 0?\nA. None\nB. 1\nC. 2\nD. 3\nAnswer:")
    assert [row["subject"] for row in runs[0]] == ["anatomy"] * 8 + ["astronomy"] * 8
    accuracy = sum(row["prediction"] == row["answer"] for row in runs[0]) / 16
    assert "16 questions, 5-shot" in run.stdout
    assert f"Average accuracy: {accuracy:.3f}" in run.stdout
    first, second = map(json.loads, (tmp_path / "result.jsonl").read_text().splitlines())
    expected = {"task": "mmlu", "backend": "srt", "num_gpus": 0, "accuracy": round(accuracy, 3)}
    expected |= {"num_requests": 16, "other": {"nsub": 60, "parallel": 64}}
    expected |= {"format": "mmlu-run", "version": 1}
    assert first == {**expected, "latency": first["latency"]}
    assert second["accuracy"] == first["accuracy"]


def test_interrupted_run_resumes_and_asks_only_the_rest(plain, tmp_path, own_cache):
    flags = ["-d", write_data(tmp_path / "data", tests=100), "--parallel", 1]
    flags += ["--raw-result-file", "raw.jsonl"]
    with subprocess.Popen(command_for(plain.server, *flags), cwd=tmp_path) as first:
        while first.poll() is None and not any(
            file.read_bytes().count(b"\n") > 20 for file in own_cache.glob("mmlu-runs/*")
        ):
            time.sleep(0.01)
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130
    assert not (tmp_path / "result.jsonl").read_text()

    # A marked answer shows what was not asked again. The half line is what a kill may leave.
    (journal,) = own_cache.glob("mmlu-runs/*")
    journal.write_text(journal.read_text().replace('"text": "', '"text": "kept') + '\n[199, {"te')
    run = run_script(plain.server, tmp_path, *flags)
    kept = [row["output"].startswith("kept") for row in read_results(tmp_path / "raw.jsonl")]
    assert len(kept) == 200 > sum(kept) >= 20
    assert f"Resuming with {sum(kept)} answers" in run.stdout
    assert not journal.exists()


def interrupt(flags, monkeypatch):
    """Runs until the answers are all in the journal, and stops before they are scored."""
    with monkeypatch.context() as patch:
        patch.setattr(command, "scores_by_category", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            main(flags)


@pytest.mark.slow
def test_run_resumes_only_with_the_same_weights(tmp_path, own_cache, monkeypatch, capsys):
    model = write_model(tmp_path / "model", SMALL)
    tuned = shutil.copytree(model, tmp_path / "tuned")
    generator = torch.Generator().manual_seed(0)
    for file in tuned.glob("*.safetensors"):
        tensors = load_file(model / file.name)
        for tensor in tensors.values():
            tensor *= 1 + 0.05 * torch.randn(tensor.shape, generator=generator)
        save_file(tensors, file)
    monkeypatch.chdir(tmp_path)
    data = write_data(tmp_path / "data")
    with serve(model, is_admin=True) as server:
        for backend in ("srt", "openai"):
            flags = ["-d", str(data), "--base-url", server.url, "--backend", backend]
            interrupt(flags, monkeypatch)
            interrupt(flags, monkeypatch)
            assert "Resuming with 16 answers" in capsys.readouterr().out
            for old, new in ((model, tmp_path / "old"), (tuned, model), (tmp_path / "old", tuned)):
                old.rename(new)
            server.post("/update_weights_from_disk", {"model_path": str(model)})
            main([*flags, "--raw-result-file", "second"])
            assert "Starting again" in capsys.readouterr().out
            main([*flags, "--raw-result-file", "fresh"])
            assert read_results("second") == read_results("fresh")


def test_examples_are_computed_once_per_subject(plain, tmp_path):
    from sglang_cohere.evals.mmlu.asking import ask_all
    from sglang_cohere.evals.mmlu.prompts import load_items

    items = load_items(write_data(tmp_path))
    plain.server.flush_cache()
    replies = ask_all(plain.server, items, parallel=64)
    # One token per byte, and one BOS.
    assert [r["meta_info"]["prompt_tokens"] for r in replies] == [len(i.prompt) + 1 for i in items]
    examples = items[0].prompt.index("test 0?")
    misses = [
        i for i, reply in enumerate(replies) if reply["meta_info"]["cached_tokens"] < examples
    ]
    assert misses == [0, 8]


def test_failed_request_is_an_error_and_leaves_no_score(plain, tmp_path):
    run = run_script(plain.server, tmp_path, "-d", write_data(tmp_path / "data", padding="x" * 200))
    assert run.returncode == 2
    assert "context length" in run.stderr
    assert "accuracy" not in run.stdout + (tmp_path / "result.jsonl").read_text()


def test_check_fails_a_model_that_guesses(plain, tmp_path):
    flags = ["-d", write_data(tmp_path / "data", tests=7021), "--limit", 100, "--check"]
    run = run_script(plain.server, tmp_path, *flags, "--model", "Command R7B")
    assert run.returncode == 1, run.stderr
    assert "FAIL" in run.stdout
    assert "66.1  (5-shot, one token" in run.stdout
    assert "65.2  (5-shot, chain of thought" in run.stdout


def test_check_says_when_it_has_too_few_questions(plain, tmp_path):
    flags = ["-d", write_data(tmp_path / "data", tests=7021), "--limit", 1, "--check"]
    run = run_script(plain.server, tmp_path, *flags, "--model", "Command R7B")
    assert run.returncode == 3, run.stderr
    assert "TOO FEW QUESTIONS TO TELL" in run.stdout


def test_key_and_openais_api_give_the_same_answers_as_sglangs(chatting, tmp_path):
    data = write_data(tmp_path / "data", tests=3)
    answers = {}
    run = run_script(chatting.server, tmp_path, "-d", data)
    assert run.returncode == 2
    assert "Pass its key with --api-key" in run.stderr
    for backend in ("srt", "openai"):
        flags = ["--api-key", KEY, "--backend", backend, "--raw-result-file", backend]
        run = run_script(chatting.server, tmp_path, "-d", data, *flags)
        assert run.returncode == 0, run.stderr
        answers[backend] = read_results(tmp_path / backend)
    assert answers["srt"] == answers["openai"]
    assert [run["backend"] for run in read_results(tmp_path / "result.jsonl")] == ["srt", "openai"]


@pytest.fixture
def choice():
    return {"text": " B"}


@pytest.fixture
def peer(choice):
    """The least that OpenAI's API asks: two models and no usage. The second gives `choice`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply("/v1/models", {"data": [{"id": "first"}, {"id": "second"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_asked_right = (body["model"], body["max_tokens"], body["temperature"]) == (
                "second",
                1,
                0,
            )
            self.reply("/v1/completions", {"choices": [choice] * is_asked_right})

        def reply(self, route, body):
            self.send_response(200 if self.path == route else 404)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("ending", ["", "/v1", "/v1/"])
def test_other_server_is_scored_through_openais_api(peer, tmp_path, capsys, own_cache, ending):
    flags = [
        "-d",
        str(write_data(tmp_path / "data")),
        "--base-url",
        peer + ending,
        "--parallel",
        "2",
    ]
    flags += ["--result-file", str(tmp_path / "result.jsonl")]
    with pytest.raises(ValueError, match=r"lists first, second\. Choose one with --model"):
        main(flags)
    with pytest.raises(RequestError, match="gave no completion"):
        main([*flags, "--model", "first"])
    assert main([*flags, "--model", "second"]) == 0
    assert "Average accuracy: 0.250" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("before", "after", "resumes"),
    [
        ({"token_logprobs": [-1.0]}, {"token_logprobs": [-1.01]}, True),
        ({"token_logprobs": [-1.0]}, {"token_logprobs": [-1.05]}, False),
        ({"content": [{"logprob": -1.0}]}, {"content": [{"logprob": -1.0}]}, True),
        (None, None, False),
    ],
    ids=["rounding", "other weights", "llama.cpp", "no logprobs"],
)
def test_answers_are_kept_only_if_logprobs_show_the_same_model(
    peer, choice, tmp_path, own_cache, monkeypatch, capsys, before, after, resumes
):
    monkeypatch.chdir(tmp_path)
    flags = ["-d", str(write_data(tmp_path / "data")), "--base-url", peer, "--model", "second"]
    flags += ["--parallel", "2"]
    choice |= {"logprobs": before}
    interrupt(flags, monkeypatch)
    choice |= {"logprobs": after, "text": " C"}
    main([*flags, "--raw-result-file", "raw"])
    assert {row["prediction"] for row in read_results("raw")} == {"B" if resumes else "C"}
    assert ("Starting again" in capsys.readouterr().out) != resumes


def test_real_checkpoint_reaches_its_published_score(request, tmp_path):
    from huggingface_hub import try_to_load_from_cache

    model = os.environ.get("SGLANG_COHERE_TEST_MODEL")
    if not model:
        pytest.skip("SGLANG_COHERE_TEST_MODEL does not name a real checkpoint")
    if not (
        Path(model).exists() if model[0] in "/." else try_to_load_from_cache(model, "config.json")
    ):
        pytest.skip(f"{model} is not on this machine")
    data = request.getfixturevalue("mmlu_folder")
    with serve(model, "--trust-remote-code") as server:
        run = run_script(server, tmp_path, "--data_dir", data, "--check")
    assert run.returncode == 0, run.stdout + run.stderr
