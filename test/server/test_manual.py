"""Runs the commands of the README and the guide as they are printed, on a stand-in."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve_command
from support.clients import client_program
from support.models import write_model

ROOT = Path(__file__).parents[2]
MODEL = "CohereLabs/c4ai-command-r7b-12-2024"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


README = commands("README.md")
GUIDE = commands("docs/guide.md")
INSTALL, CHAT, LAUNCH, MMLU, DEMO, TESTS = README
CHAT_ABOUT_FILE, SERVE, CURL, LM_EVAL, BENCHMARK, PLAN, LAPTOP = GUIDE


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = {**SMALL, "max_position_embeddings": 8192}
    path = write_model(tmp_path_factory.mktemp("manual"), config)
    (path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return path


def adapted(command, model, port=30000):
    program = str(Path(sys.executable).with_name(command[0]))
    if command[0] in ("curl", "lm_eval"):
        program = command[0] if command[0] == "curl" else client_program(command[0])
    program = sys.executable if command[0] == "python" else program
    words = (word.replace("30000", str(port)).replace(MODEL, str(model)) for word in command[1:])
    return [program, *words]


@contextlib.contextmanager
def started(command, model):
    """The port that `serve_command` adds comes last, and so wins."""
    with serve_command(adapted(command, model), "fired up and ready") as server:
        assert "sglang-cohere serves" in server.log
        yield server


def output_of(command, model, server=None, folder=ROOT, **env):
    port = server.url.rpartition(":")[2] if server else None
    run = subprocess.run(
        adapted(command, model, port),
        cwd=folder,
        env={**os.environ, **env},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.fixture(scope="module")
def served(model):
    with started(SERVE, model) as server:
        yield server


def test_set_up_commands_are_the_scripts_that_other_tests_and_ci_run():
    assert (DEMO, TESTS) == (["scripts/demo"], ["scripts/test"])
    assert "exec sglang-cohere demo" in (ROOT / DEMO[0]).read_text()
    assert "\nscripts/test " in (ROOT / ".ci" / "run").read_text()


@pytest.mark.slow
def test_install_builds_a_wheel_with_the_kernels_and_no_harness(tmp_path):
    assert INSTALL == ["pip", "install", "."]
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(command, check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert "sglang_cohere/cpu/libkernels_portable.so" in names
    assert "sglang_cohere/host/model/weights/calibration.txt" in names
    assert not [name for name in names if "harness" in name or "csrc" in name]


def test_readmes_server_is_scored_by_its_script(model, tmp_path):
    for split in ("dev", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / f"anatomy_{split}.csv").write_text("Which?,a,b,c,d,A\n" * 5)
    with started(LAUNCH, model) as server:
        command = [MMLU[0], str(ROOT / MMLU[1]), *MMLU[2:], "--port", "30000"]
        output = output_of(command, model, server, tmp_path, SGLANG_COHERE_MMLU_DIR=str(tmp_path))
    assert re.search(r"overall.*\b5\b", output)


@pytest.mark.parametrize("command", [CHAT, pytest.param(CHAT_ABOUT_FILE, marks=pytest.mark.slow)])
def test_chat_starts_a_server_and_answers_a_pipe(tmp_path, own_cache, command):
    model = write_model(tmp_path / "model", SMALL)
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    (tmp_path / "README.md").write_text("Hello")
    options = {"cwd": tmp_path, "input": b"Hello", "capture_output": True}
    run = subprocess.run(adapted(command, model), **options)
    assert (run.returncode, bool(run.stdout.strip())) == (0, True), run.stderr
    assert str(own_cache / "prompts-").encode() in run.stderr


def test_curl_gets_a_chat_reply(model, served):
    (choice,) = json.loads(output_of(CURL, model, served))["choices"]
    assert choice["message"]["role"] == "assistant"


def test_lm_evaluation_harness_scores_the_server(model, served, tmp_path):
    output = output_of(LM_EVAL, model, served, HF_DATASETS_CACHE=str(tmp_path), PYTHONPATH="")
    assert re.search(r"capitals.*acc.*\d\.\d", output)


def test_serving_benchmark_completes_every_request(model, served, tmp_path):
    assert re.search(r"Successful requests: +16", output_of(BENCHMARK, model, served, tmp_path))


def test_offline_engine_generates(model, tmp_path):
    (program,) = blocks("docs/guide.md", "python")
    (tmp_path / "offline.py").write_text(program.replace(MODEL, str(model)))
    output = output_of(["python", "offline.py"], model, folder=tmp_path)
    assert len(re.findall(r"^['\"].+['\"]$", output, re.MULTILINE)) == 2


def test_laptop_is_planned_and_served_in_int4(model):
    assert "--quantization int4" in output_of(PLAN, model)
    with started(LAPTOP, model) as server:
        assert "matrices in int4" in server.log
        assert len(server.generate([5, 6, 7], 4)["output_ids"]) == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_source_path_leads_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{path}#{anchor}"
    package = ROOT / "python" / "sglang_cohere"
    for path in re.findall(r"`([\w.]+/[\w/]+\.(?:py|txt|h))`", text):
        assert any((folder / path).exists() for folder in (ROOT, package, package / "cpu")), path
