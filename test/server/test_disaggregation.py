"""A decode server on the emulated GPU. SGLang's fake transfer stands for its prefill partner."""

import pytest
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST

from sglang_cohere.evals.server import serve
from support.chat import COMMAND_R_TEMPLATES, QUESTION, TOOLS, chatting_with
from support.emulated_gpu import emulating
from support.models import GPU_SHAPED, WINDOW, write_model
from support.parity import prompt

DECODE = ["--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "fake"]
DECODE += ["--attention-backend", "fa3", "--skip-server-warmup", "--dtype", "float32"]
DECODE += ["--max-total-tokens", 4096, "--max-running-requests", 2, "--chunked-prefill-size", 32]
# The other way to hold a retracted request needs pinned memory.
DECODE += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
# This host is only a marker for the fake transfer, which opens no connection.
PARTNER = {"bootstrap_host": FAKE_BOOTSTRAP_HOST, "bootstrap_port": 1, "bootstrap_room": 7}


@pytest.mark.parametrize("page", [1, 16])
def test_decode_server_takes_a_prompt_far_longer_than_its_windows(tmp_path, page):
    flags = [*DECODE, "--page-size", page, "--num-reserved-decode-tokens", 20]
    with serve(write_model(tmp_path, GPU_SHAPED), *flags, env=emulating()) as server:
        usage = server.memory_usage()
        reply = server.generate(prompt(480), 2, **PARTNER)
    assert reply["meta_info"]["completion_tokens"] == 2
    if page > 1:
        # SGLang lets two requests arrive for each that runs.
        assert 6 * (WINDOW + 20 + page) <= usage["token_capacity_swa"] < usage["token_capacity"] / 4


def test_v2_passes_on_its_partner_and_a_second_pass_is_refused(tmp_path):
    with chatting_with(tmp_path, COMMAND_R_TEMPLATES, *DECODE, env=emulating()) as chat:
        assert "a disaggregated server has no partner" in chat.server.log
        body = {"model": "m", "messages": QUESTION, "max_tokens": 2, **PARTNER}
        assert chat.post("/v2/chat", body).json()["usage"]["tokens"]["output_tokens"] == 2
        for route in ("/v2/chat", "/v1/chat/completions"):
            reply = chat.post(route, body | {"tools": TOOLS})
            assert reply.status_code == 400
            assert "second pass" in reply.text
