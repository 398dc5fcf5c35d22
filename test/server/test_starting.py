"""A start that a person can read, whether it succeeds or not."""

import re
import socket
import subprocess
import sys
import time

import pytest

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import StartError, serve
from support.models import COMMAND_A, write_config, write_model


def lines_of(log):
    """Without SGLang's own two about its newer command, and without the timed ones."""
    return [
        line
        for line in log.splitlines()
        if not re.search(r"^\[20|sglang serve|warnings.warn", line)
    ]


def refusal(*arguments):
    with pytest.raises(StartError) as stopped, serve(*arguments):
        pass
    (line,) = lines_of(stopped.value.log)
    return line


@pytest.mark.parametrize("command", [["-m", "sglang.launch_server"], ["sglang", "serve"]], ids=str)
def test_port_that_is_taken_gets_one_line_before_the_model_loads(tmp_path, command):
    if command[0] == "sglang":
        command = [sys.executable.rpartition("/")[0] + "/sglang", "serve"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [
            "--model-path",
            write_model(tmp_path, SMALL),
            "--port",
            str(taken.getsockname()[1]),
        ]
        run = subprocess.run([sys.executable, *command, *flags], capture_output=True, text=True)
    (line,) = lines_of(run.stdout + run.stderr)
    assert re.fullmatch(r"error: .* Address already in use\. .* another --port .*", line)
    assert (run.returncode, "sglang-cohere serves" in run.stderr) == (1, False)


@pytest.mark.parametrize("name", ["command-r7b:7b", "/no/such/model.gguf", "./no/such/folder"])
def test_name_that_is_no_model_says_what_to_type(name):
    assert re.fullmatch(rf"error: {name} is no file or folder.* CohereLabs/.*", refusal(name))


def test_wrong_flag_gets_no_usage(tmp_path):
    assert re.fullmatch("error: .*'q4_0'.* int4 .*", refusal(tmp_path, "--quantization", "q4_0"))
    assert re.fullmatch("error: unrecognized .*--colour.*", refusal(tmp_path, "--colour"))


def test_model_that_is_too_large_gets_one_line(tmp_path):
    huge = write_config(tmp_path, {**COMMAND_A, "num_hidden_layers": 4000})
    assert re.fullmatch("error: This model's weights take at least .*", refusal(huge))


def test_log_is_short_and_ends_with_the_url_the_context_and_the_memory(plain):
    for _ in range(300):
        if "is ready at" in plain.server.log:
            break
        time.sleep(0.1)
    start, _, rest = plain.server.log.partition("sglang-cohere is ready at ")
    context = plain.server.get("/v1/models")["data"][0]["max_model_len"]
    assert re.match(
        rf"{plain.server.url}\. A request can hold {context} tokens\. The weights take [\d.]+ GiB, "
        r"and each rank's KV cache up to [\d.]+ GiB\.\n",
        rest,
    )
    assert ("fired up" in start, len(start) < 10_000, "OTHER" in start) == (True, True, False)
