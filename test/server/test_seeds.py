"""A request's seed with no flag, and deterministic inference, on a CPU and the emulated GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve
from support.chat import QUESTION
from support.emulated_gpu import emulating
from support.models import COMMAND_R, GPU_SHAPED, MOE, write_model
from support.parity import prompt


def sample(server, seed, ids=None, **settings):
    """Each token with its logprob, so that equal replies were also rounded alike."""
    params = {"temperature": 0.7, "max_new_tokens": 24, "ignore_eos": True, **settings}
    body = {"input_ids": ids or prompt(70), "return_logprob": True}
    reply = server.post("/generate", {**body, "sampling_params": {**params, "sampling_seed": seed}})
    replies = reply if isinstance(reply, list) else [reply]
    return [one["meta_info"]["output_token_logprobs"] for one in replies]


def tokens(replies):
    return [tuple(token for _, token, _ in reply) for reply in replies]


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9, "top_k": 50, "min_p": 0.01}], ids=str)
@pytest.mark.parametrize("seed", [0, 1, -(2**63)])
def test_seed_gives_the_same_bits_from_a_cold_and_a_warm_prefix_cache(plain, seed, settings):
    plain.server.flush_cache()
    cold, warm, other = (sample(plain.server, s, **settings) for s in (seed, seed, seed + 1))
    assert cold == warm
    assert tokens(cold) != tokens(other)


def test_seed_draws_afresh_at_each_position(plain):
    # So hot that every token is as likely as any other.
    (drawn,) = tokens(sample(plain.server, 1, temperature=1e6))
    assert len(set(drawn)) > 20


def test_requests_with_no_seed_stay_random_beside_seeded_ones(tight):
    with ThreadPoolExecutor(4) as pool:
        first, second, *others = pool.map(
            lambda s: tokens(sample(tight.server, s)), [7, 7, None, None]
        )
    assert first == second
    assert len({first[0], others[0][0], others[1][0]}) == 3


def test_replies_of_one_seeded_request_differ_and_repeat(tight):
    first, second = (tokens(sample(tight.server, 1, n=3)) for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


def test_seeded_request_may_ask_for_its_sampling_mask(tight):
    params = {"top_k": 5, "sampling_seed": 1, "max_new_tokens": 12, "ignore_eos": True}
    body = {"input_ids": prompt(9), "sampling_params": params, "return_sampling_mask": True}
    first, second = (tight.server.post("/generate", body) for _ in range(2))
    assert first["output_ids"] == second["output_ids"]
    masks = first["meta_info"]["output_token_sampling_mask"]
    assert all(len(m) == 5 and t in m for t, m in zip(first["output_ids"], masks, strict=True))


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v2/chat"])
def test_seed_repeats_a_reply_on_each_route(chatting, route):
    def reply(seed):
        asked = {"prompt": "Hi"} if route == "/v1/completions" else {"messages": QUESTION}
        body = {"model": "m", **asked, "seed": seed, "temperature": 0.7, "max_tokens": 12}
        answer = chatting.post(route, body).json()
        return answer["message"] if route == "/v2/chat" else answer["choices"]

    assert reply(1) == reply(1) != reply(2)


def test_seed_is_kept_beside_drafts(tmp_path):
    flags = ["--speculative-algorithm", "NGRAM", "--quantization", "int8"]
    with serve(write_model(tmp_path, SMALL), *flags) as server:
        first, second, other = (sample(server, seed, prompt(9) * 4) for seed in (1, 1, 2))
    assert first == second
    assert tokens(first) != tokens(other)


@pytest.mark.parametrize("flags", [[], ["--quantization", "int4"]], ids=["bf16", "int4"])
def test_deterministic_inference_gives_the_same_bits_in_any_batch(tmp_path, flags):
    flags = [*flags, "--enable-deterministic-inference", "--chunked-prefill-size", 32]
    with serve(write_model(tmp_path, MOE), *flags) as server, ThreadPoolExecutor(6) as pool:
        prompts = [prompt(length) for length in (1, 3, 20, 70, 71, 300)]
        alone = [sample(server, None, ids) for ids in prompts]
        server.flush_cache()
        assert list(pool.map(lambda ids: sample(server, None, ids), prompts)) == alone


def test_seeded_request_shares_a_batch_with_a_beam_search(tmp_path):
    beams = {"beam_width": 3, "max_new_tokens": 24, "ignore_eos": True}
    seeded = {"sampling_seed": 1, "max_new_tokens": 24, "ignore_eos": True}
    with serve(write_model(tmp_path, COMMAND_R), "--dtype", "float32") as server:
        alone = server.post("/generate", {"input_ids": prompt(9), "sampling_params": seeded})
        body = {"input_ids": [prompt(5), prompt(9)], "sampling_params": [beams, seeded]}
        assert server.post("/generate", body)[-1]["output_ids"] == alone["output_ids"]


@pytest.mark.slow
def test_gpu_with_drafts_refuses_a_seed_on_each_route_unless_greedy(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ messages[-1].content }}<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|><|START_RESPONSE|>"
    )

    def bodies(temperature):
        common = {"model": "m", "seed": 1, "temperature": temperature, "max_tokens": 1}
        params = {"sampling_seed": 1, "temperature": temperature, "max_new_tokens": 1}
        options = {"seed": 1, "temperature": temperature, "num_predict": 1}
        return {
            "/generate": {"text": ["a", "b"], "sampling_params": params},
            "/v1/completions": {**common, "prompt": "Hi", "n": 2},
            "/v1/chat/completions": {**common, "messages": QUESTION},
            "/v1/chat": {**common, "message": "Hi"},
            "/v2/chat": {**common, "messages": QUESTION},
            "/api/chat": {"model": "m", "messages": QUESTION, "options": options},
        }.items()

    flags = ["--speculative-algorithm", "NGRAM", "--chat-template", template]
    flags += ["--attention-backend", "fa3", "--dtype", "float32", "--skip-server-warmup"]
    flags += ["--max-total-tokens", 1024, "--max-running-requests", 2]
    with serve(write_model(tmp_path / "model", GPU_SHAPED), *flags, env=emulating()) as server:
        for route, body in bodies(0.7):
            for stream in (False, route != "/generate"):
                with pytest.raises(RequestError, match=r"400.*--enable-deterministic-inference"):
                    server.text(route, body | {"stream": stream})
        for route, body in bodies(0):
            server.text(route, body)
