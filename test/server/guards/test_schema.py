"""Drives the routes from the server's own OpenAPI schema, and then looks for any harm."""

import subprocess

import pytest

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve
from support.chat import COMMAND_R_TEMPLATES
from support.clients import client_program
from support.models import write_model
from support.parity import prompt

KEY = "admin"
LEFT_OUT = {
    "They connect to an address that the body names.": [
        "/init_weights_send_group_for_remote_instance",
        "/init_weights_update_group",
        "/send_weights_to_remote_instance",
        "/unified-cache/external-linker",
        "/update_weights_from_ipc",
    ],
    "They ask another port of this machine.": [
        "/get_remote_instance_transfer_engine_info",
        "/remote_instance_transfer_engine_info",
    ],
    "They write where the body says.": ["/configure_logging", "/start_profile"],
    "Holding requests up or changing weights is their job.": [
        "/pause_generation",
        "/slow_down",
        "/weights_checker",
    ],
    "A 503 is its answer for a running server.": ["/checkpoint/status"],
    "SGLang answers a mistake with a 500, and serves on.": [
        "/add_external_corpus",
        "/remove_external_corpus",
        "/separate_reasoning",
        "/stop_profile",
        "/v1/loads",
    ],
}


def logprobs(server):
    server.text("/flush_cache")
    reply = server.generate(prompt(40), 4, return_logprob=True, logprob_start_len=0)["meta_info"]
    return reply["input_token_logprobs"], reply["output_token_logprobs"]


@pytest.mark.parametrize(
    ("seed", "examples"), [(1, 5), pytest.param(2, 25, marks=pytest.mark.slow)]
)
def test_no_request_gets_a_5xx_or_changes_a_later_answer(tmp_path, seed, examples):
    path = write_model(tmp_path / "model", {**SMALL, "max_position_embeddings": 256})
    (path / "chat_template.jinja").write_text(COMMAND_R_TEMPLATES["tool_use"])
    flags = ["--admin-api-key", KEY, "--enable-metrics"]
    with serve(path, *flags, api_key=KEY, env={"HF_HUB_OFFLINE": "1"}) as server:
        before = logprobs(server)
        command = [client_program("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--no-shrink"]
        command += ["--seed", str(seed), "--max-examples", str(examples), "--continue-on-failure"]
        command += ["--suppress-health-check", "all", "--request-timeout", "120"]
        command += ["--header", f"Authorization: Bearer {KEY}", "--warnings", "off"]
        command += [f"--exclude-path={path}" for paths in LEFT_OUT.values() for path in paths]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stdout + run.stderr + server.log[-3000:]
        assert logprobs(server) == before
