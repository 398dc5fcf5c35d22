"""What the files in deploy/ assume of the server. No test here builds an image."""

import re
from pathlib import Path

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


def test_gpu_image_has_the_sglang_that_the_tests_run():
    version = re.search(r"^sglang==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert f"sglang:v{version}\n" in (ROOT / "deploy" / "Dockerfile.gpu").read_text()
