"""Hidden states into and out of the model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.random_model import SMALL
from support.models import write_model
from support.parity import ask, assert_parity, prompt
from support.servers import serving

WIDTH = SMALL["hidden_size"]


def ask_with_embeddings(served, rows):
    body = {"input_embeds": rows, "return_logprob": True, "top_logprobs_num": 5}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 5}
    return served.server.post("/generate", body)["meta_info"]


def test_embeddings_equal_their_tokens_beside_requests_that_have_none(staged):
    table = staged.reference.model.get_input_embeddings().weight

    def ask_one(length):
        if length % 2:
            return ask(staged.server, [prompt(length)], 5)[0]
        reply = ask_with_embeddings(staged, table[prompt(length)].tolist())
        return {**reply, "prompt": prompt(length)}

    with ThreadPoolExecutor(12) as pool:
        assert_parity(staged, list(pool.map(ask_one, [90, *range(3, 14)])))


def test_embeddings_keep_their_float32_values(staged):
    rows = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(0))
    expected = staged.reference.model(inputs_embeds=rows[None]).logits[0, -1].log_softmax(-1)
    for logprob, token, _ in ask_with_embeddings(staged, rows.tolist())["output_top_logprobs"][0]:
        assert logprob == pytest.approx(expected[token].item(), abs=1e-3)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0.5] * (WIDTH - 1)], rf"{WIDTH} finite numbers.*shape \(1, {WIDTH - 1}\)"),
        ([[0.5] * WIDTH, [0.5]], f"{WIDTH} finite numbers"),
        ([[1e39] * WIDTH], "not finite"),
        ([[0.5] * WIDTH] * 600, "600 tokens"),
    ],
    ids=["narrow", "ragged", "huge", "long"],
)
def test_misshapen_embeddings_get_a_400_and_the_server_carries_on(staged, rows, message):
    with pytest.raises(RequestError, match=f"400.*{message}"):
        ask_with_embeddings(staged, rows)
    assert_parity(staged, ask(staged.server, [prompt(12)], 2))


@pytest.mark.slow
@pytest.mark.parametrize("layers", [(), (0, 2)], ids=["final", "for EAGLE3"])
def test_returned_states_of_the_whole_prompt_match(tmp_path, layers):
    flags = ["--return-hidden-states-mode", "full"]
    if layers:
        flags += ["--enable-return-aux-hidden-states", "--speculative-algorithm", "EAGLE3"]
        flags += ["--return-aux-hidden-state-layer-ids", *layers]
    with serving(write_model(tmp_path, SMALL), "float32", *flags) as served:
        reply = served.server.generate(prompt(20), 1, return_hidden_states=True)
    states = served.reference.model(torch.tensor([prompt(20)]), output_hidden_states=True)
    # The first is the embedding, and the last is normalised.
    expected = torch.cat([states.hidden_states[index + 1][0] for index in layers or [3]], dim=1)
    found = torch.tensor(reply["meta_info"]["hidden_states"][0])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("backend", ["cohere_cpu", "torch_native"])
def test_embedding_is_the_last_tokens_normalised_state(tmp_path, backend):
    flags = ["--is-embedding", "--attention-backend", backend, "--chunked-prefill-size", 16]
    prompts = [prompt(3), prompt(40)]
    with serving(write_model(tmp_path, SMALL), "float32", *flags) as served:
        with pytest.raises(RequestError, match=r"400.*--is-embedding"):
            served.server.generate(prompt(5), 2)
        reply = served.server.post("/v1/embeddings", {"model": "m", "input": prompts})
    for ids, found in zip(prompts, reply["data"], strict=True):
        state = served.reference.model.model(torch.tensor([ids])).last_hidden_state[0, -1]
        torch.testing.assert_close(
            torch.tensor(found["embedding"]), state / state.norm(), atol=1e-5, rtol=0
        )
