"""What the files in deploy/ assume of the server. No test here builds an image."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import requests
import yaml

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve
from support.models import write_model

ROOT = Path(__file__).parents[2]


def test_pods_flags_start_a_server_whose_probes_need_no_key(tmp_path):
    deployment, _ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    with serve(write_model(tmp_path, SMALL), *container["args"][1:]) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            path = container[probe]["httpGet"]["path"]
            assert requests.get(server.url + path, timeout=60).status_code == 200, probe
        assert requests.get(f"{server.url}/v1/models", timeout=60).status_code == 401


@pytest.fixture(params=["cpu", "gpu"])
def run_image(request, tmp_path):
    """Runs an image's entry command, with an `sglang` that only prints its arguments."""
    text = (ROOT / "deploy" / f"Dockerfile.{request.param}").read_text()
    copied = {to: str(ROOT / file) for file, to in re.findall(r"^COPY (\S+) (\S+)$", text, re.M)}
    entry = [copied.get(word, word) for word in json.loads(re.search("ENTRYPOINT (.*)", text)[1])]
    (tmp_path / "sglang").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "sglang").chmod(0o755)

    def run(*flags, **env):
        env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        return subprocess.run([*entry, *flags], env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    "flags",
    [[], ["--api-key", ""], ["--api-key="], ["--admin-api-key", "a"], ["--api-key=$(API_KEY)"]],
    ids=str,
)
def test_container_with_no_key_does_not_serve(run_image, flags):
    run = run_image("--model-path", "m", *flags)
    assert (run.returncode, run.stdout) == (2, "")
    assert "key" in run.stderr


@pytest.mark.parametrize(
    ("flags", "env"),
    [(["--api-key", "a b"], {}), (["--api-key=a"], {}), ([], {"SGLANG_COHERE_ALLOW_NO_KEY": "1"})],
    ids=str,
)
def test_container_serves_with_a_key_or_the_choice_to_go_without(run_image, flags, env):
    run = run_image("--model-path", "m", *flags, **env)
    assert run.stdout.splitlines() == ["serve", "--host", "0.0.0.0", "--model-path", "m", *flags]


def test_entry_script_is_part_of_what_docker_builds_from():
    assert "!deploy/entrypoint.sh" in (ROOT / ".dockerignore").read_text().splitlines()


def test_gpu_image_has_the_sglang_that_the_tests_run():
    version = re.search(r"^sglang==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert f"sglang:v{version}\n" in (ROOT / "deploy" / "Dockerfile.gpu").read_text()
