"""Cohere's published kinds of draft in SGLang's own workers, on an emulated GPU."""

import functools

import pytest

from sglang_cohere.evals.server import StartError, serve
from support import drafts
from support.emulated_gpu import assert_real_loop, emulating
from support.models import GPU_SHAPED, WINDOW, write_model
from support.parity import ask, prompt
from support.servers import serving

TARGET = {**GPU_SHAPED, "tie_word_embeddings": False}


def assert_drafts_match(folder, flags, draft_runner, reference_logits):
    path = write_model(folder / "model", TARGET, drafts.few_likely_tokens(3))
    spy = drafts.Spy(folder / "spy")
    flags = [*flags, *spy.flags, "--skip-server-warmup", "--max-running-requests", 2]
    flags += ["--attention-backend", "triton"]
    with serving(path, "float32", *flags, "--max-total-tokens", 1024, env=emulating()) as served:
        (reply,) = ask(served.server, [prompt(2 * WINDOW)], 12)
        found = spy.take()
        (again,) = ask(served.server, [prompt(2 * WINDOW) + prompt(2)], 5)
        assert_real_loop(served.server, "Prefill", "Decode", draft_runner)
    assert again["cached_tokens"] > WINDOW
    drafts.assert_greedy(served, [reply, again])
    matched, steps = drafts.count_matching_chains(found, reply, reference_logits(served.reference))
    assert matched == steps > 2


@pytest.mark.slow
def test_eagle_heads_logits_match_a_plain_reference(tmp_path):
    head = drafts.write_eagle_head(tmp_path / "draft", TARGET)
    flags = drafts.draft_flags("EAGLE", head)
    assert_drafts_match(
        tmp_path,
        flags,
        "draft EAGLEDraft",
        lambda target: drafts.EagleReference(head, target).logits,
    )


@pytest.mark.usefixtures("own_cache")
def test_dflash_draft_from_the_speculators_library_matches_a_plain_reference(tmp_path):
    draft = drafts.DflashDraft(tmp_path / "draft", TARGET)
    flags = drafts.draft_flags("DFLASH", draft.path)[:4]
    assert_drafts_match(
        tmp_path, flags, "draft Decode", lambda target: functools.partial(draft.logits, target)
    )


@pytest.mark.slow
def test_backend_that_cannot_verify_past_the_window_stops_the_start(tmp_path):
    flags = ["--attention-backend", "torch_native", "--speculative-algorithm", "NGRAM"]
    refusal = pytest.raises(StartError, match="Use --attention-backend fa3 or triton")
    with refusal, serve(write_model(tmp_path, GPU_SHAPED), *flags, env=emulating()):
        pass
