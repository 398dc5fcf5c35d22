"""A request whose logits are not finite fails alone, and says why."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fields

import pytest
import torch

from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.weights.names import EMBEDDING
from support.emulated_gpu import emulating
from support.models import GPU_SHAPED, write_model
from support.parity import ask, assert_parity
from support.servers import serving

BROKEN = 7
ON_GPU = ["--attention-backend", "triton", "--skip-server-warmup"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulated gpu", marks=pytest.mark.slow)])
def test_token_whose_embedding_is_nan_fails_only_the_requests_that_hold_it(tmp_path, device):
    config = {**(SMALL if device == "cpu" else GPU_SHAPED), "tie_word_embeddings": False}
    path = write_model(tmp_path, config, lambda t: t[EMBEDDING][BROKEN].fill_(torch.nan))
    flags, env = ([], None) if device == "cpu" else (ON_GPU, emulating())
    sound = list(range(20, 32))
    with serving(path, "float32", *flags, env=env) as served, ThreadPoolExecutor(1) as pool:
        # These come first, so that theirs would be the copy of the sound prefix that is cached.
        score = {
            "query": [*sound[:6], BROKEN],
            "items": [[8]],
            "label_token_ids": [9],
            "model": "m",
        }
        for route, body in (("/v1/score", score), ("/generate", {"input_ids": [*sound, BROKEN]})):
            with pytest.raises(RequestError, match=r"400.*not finite"):
                served.server.post(route, body)
            assert_parity(served, ask(served.server, [sound], 2))
            served.server.flush_cache()
        other = pool.submit(ask, served.server, [sound], 10)
        for settings in ({"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}):
            body = {"input_ids": [*sound, BROKEN, 9], "sampling_params": settings}
            with pytest.raises(RequestError, match=r"400.*not finite"):
                served.server.post("/generate", body)
        assert_parity(served, other.result())
        # The sound prefix is still cached, and the slots that held a NaN are used again.
        assert_parity(served, ask(served.server, [[*sound, 8, 9]]))
        served.server.text("/flush_cache")
        assert_parity(served, ask(served.server, [sound[:3]], 20))


@pytest.fixture
def overlapping(monkeypatch):
    """A step of two requests, the second broken. Overlap itself takes a GPU's streams."""
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from sglang_cohere.host.scheduler import non_finite

    monkeypatch.setattr(non_finite, "get_schedule", lambda: Fields(disable_overlap_schedule=False))
    monkeypatch.setattr(non_finite, "get_parallel", lambda: Fields(pp_size=1))
    output = Fields(next_token_logits=torch.tensor([[0, 1, -torch.inf], [0, torch.nan, -2]]))
    batch = Fields(forward_mode=ForwardMode.EXTEND, is_prefill_only=False)
    batch.reqs = [Fields(skip_radix_cache_insert=False) for _ in range(2)]
    batch.model_config = Fields(vocab_size=3)
    return non_finite, Fields(logits_output=output, copy_done=None), batch


@pytest.mark.parametrize("beside_a_grammar", [False, True])
def test_overlapping_scheduler_gets_a_real_token_first_and_the_mark_later(
    overlapping, beside_a_grammar
):
    guard, result, batch = overlapping
    result.next_token_ids = tokens = guard.sample_finite(
        lambda _, output: output.next_token_logits.argmax(-1), batch, result.logits_output
    )
    if beside_a_grammar:
        guard.mark_tokens(None, result, batch)
        assert result.next_token_ids.tolist() == [1, 3]
    guard.mark_broken_rows(batch, batch, result)
    assert tokens.tolist() == [1, 0]
    assert result.next_token_ids.tolist() == [1, 3]
    assert [request.skip_radix_cache_insert for request in batch.reqs] == [False, True]


def test_scored_batch_is_judged_by_its_own_logits_after_the_next_step_has_run(overlapping):
    guard, result, batch = overlapping
    batch.is_prefill_only = True
    guard.note_unsampled_peaks(result, None, batch)
    result.logits_output.next_token_logits.copy_(torch.tensor([[torch.nan], [0]]))
    guard.mark_broken_rows(batch, batch, result)
    assert [request.skip_radix_cache_insert for request in batch.reqs] == [False, True]
