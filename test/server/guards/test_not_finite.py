"""A request whose logits are not finite fails alone and says why, in every mode of serving."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sglang_cohere.evals.client import RequestError
from sglang_cohere.weights.names import EMBEDDING
from support.drafts import draft_flags
from support.emulated_gpu import emulating
from support.models import GPU_SHAPED, write_model
from support.parity import ask, assert_parity
from support.servers import CHUNK, serving

BROKEN = 7
AVOIDING_IT = {"logit_bias": {str(BROKEN): -1000}}
SOUND = list(range(20, 32))
NGRAM = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 5]
# The model is its own draft, so it often proposes the broken token.
OWN_DRAFT = draft_flags("STANDALONE", ".")
MODES = {
    "cpu": [],
    "cpu, n-grams": NGRAM,
    "cpu, a draft model": OWN_DRAFT,
    "cpu, stages": ["--pp-size", 2],
    "fa3": [],
    "fa3, a draft model": OWN_DRAFT,
    "fa3, a tree of n-grams": NGRAM,
    "fa3, no overlap": ["--disable-overlap-schedule"],
    "fa3, stages": ["--pp-size", 2],
    "triton, mixed batches": ["--enable-mixed-chunk"],
}
IN_CI = ("cpu, a draft model", "cpu, stages", "fa3")


def spoil(tensors):
    """The token's embedding is NaN, and the model likes to write it."""
    tensors[EMBEDDING][BROKEN] = torch.nan
    tensors["lm_head.weight"][BROKEN] *= 30


@pytest.fixture(
    scope="module",
    params=[pytest.param(mode, marks=[pytest.mark.slow] * (mode not in IN_CI)) for mode in MODES],
)
def served(request, tmp_path_factory):
    # With a wide window, any prefix of a cached prompt can be shared.
    config = {**GPU_SHAPED, "tie_word_embeddings": False, "sliding_window": 64}
    path = write_model(tmp_path_factory.mktemp("broken"), config, spoil)
    flags = [path if flag == "." else flag for flag in MODES[request.param]]
    flags += ["--chunked-prefill-size", CHUNK, "--max-running-requests", 3, "--skip-server-warmup"]
    backend = request.param.split(",")[0]
    flags += [] if backend == "cpu" else ["--attention-backend", backend]
    with serving(path, "float32", *flags, env=None if backend == "cpu" else emulating()) as served:
        yield served


def write(served, prompt, count, **settings):
    settings = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True, **settings}
    body = {"input_ids": prompt, "sampling_params": settings}
    return served.server.post("/generate", body)["output_ids"]


def greedy(served, prompt, count, avoiding=True):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and tokens[-1] != BROKEN:
        logprobs = served.reference.logprobs(tokens)[-1]
        logprobs[BROKEN] -= 1000 * avoiding
        tokens.append(int(logprobs.argmax()))
    return tokens[len(prompt) :]


def refusal():
    return pytest.raises(RequestError, match=r"400.*not finite")


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.7, "top_p": 0.9}, {"max_new_tokens": 0}, {"regex": "[a-z]{9}"}],
    ids=["greedy", "sampled", "only read", "a grammar"],
)
def test_prompt_that_holds_the_token_fails(served, settings):
    with refusal():
        write(served, [*SOUND, BROKEN, 9], 1, **settings)


@pytest.mark.parametrize("item", [[BROKEN], [BROKEN, 8]])
def test_score_fails(served, item):
    body = {"query": [30], "items": [item], "label_token_ids": [9, 10], "model": "m"}
    with refusal():
        served.server.post("/v1/score", {**body, "apply_softmax": True})
    assert_parity(served, ask(served.server, [[30, 8]], 1))


def test_reply_fails_only_if_it_goes_on_after_the_token(served):
    replies = ((SOUND[:n], greedy(served, SOUND[:n], 9, avoiding=False)) for n in range(1, 13))
    prompt, reply = next(pair for pair in replies if 1 < len(pair[1]) < 9)
    assert write(served, prompt, len(reply)) == reply
    for more in (1, 5):
        with refusal():
            write(served, prompt, len(reply) + more)
    # A draft of the token is now rejected, and must do no harm.
    assert write(served, prompt, 9, **AVOIDING_IT) == greedy(served, prompt, 9)


@pytest.mark.parametrize("count", [0, 3], ids=["only read", "sampled"])
def test_tokens_before_it_are_right_in_the_prefix_cache(served, count):
    """The prompt's first chunk is cached before anything is known of its logits."""
    served.server.flush_cache()
    with refusal():
        write(served, [*SOUND, BROKEN, *range(40, 40 + 2 * CHUNK)], count)
    (reply,) = ask(served.server, [[*SOUND, 8, 9]], 1)
    assert reply["cached_tokens"] > 0
    assert_parity(served, [reply])


@pytest.mark.parametrize("grammar", [{}, {"regex": "[a-z]{12}"}], ids=["plain", "a grammar"])
def test_others_in_its_batches_write_what_they_write_alone(served, grammar):
    served.server.flush_cache()  # They then take slots that have held a NaN.
    alone = write(served, SOUND, 12, **AVOIDING_IT, **grammar)
    assert grammar or alone == greedy(served, SOUND, 12)
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(write, served, SOUND, 12, **AVOIDING_IT, **grammar)
        while not beside.done():
            with refusal():
                write(served, SOUND[:3], 4, logit_bias={str(BROKEN): 1000})
    assert beside.result() == alone


def test_logprobs_of_named_tokens_come_with_every_new_token(served):
    body = {"input_ids": SOUND, "return_logprob": True, "token_ids_logprob": [9]}
    body["sampling_params"] = {"max_new_tokens": 4, "temperature": 0, **AVOIDING_IT}
    reply = served.server.post("/generate", body)
    found = [row[0] for row in reply["meta_info"]["output_token_ids_logprobs"]]
    logits = served.reference.logprobs(SOUND + reply["output_ids"])[len(SOUND) - 1 : -1]
    logits[:, BROKEN] -= 1000
    assert [token for _, token, _ in found] == [9] * 4
    expected = logits.log_softmax(-1)[:, 9].tolist()
    assert [logprob for logprob, *_ in found] == pytest.approx(expected, abs=1e-3)
