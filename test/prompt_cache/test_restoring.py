"""Servers that keep their prompts on disk, against transformers and against a cold read."""

import contextlib
import shutil

import pytest

from sglang_cohere.evals.pictures import data_url, picture
from sglang_cohere.evals.random_adapter import write_and_merge_adapter
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import StartError
from support.models import COMMAND_A_VISION, COMMAND_R, write_model
from support.parity import ask, assert_parity, prompt
from support.servers import FIXED_POOLS, serving

BLOCK = 64
CONFIG = {**SMALL, "sliding_window": 100, "max_position_embeddings": 2048}
FLAGS = ("--chunked-prefill-size", 48, "--max-total-tokens", 1200)


def caching(path, folder, *flags, dtype="float32", **env):
    return serving(
        path, dtype, *FLAGS, *flags, env={"SGLANG_COHERE_PROMPT_CACHE": str(folder), **env}
    )


def cached(served, tokens, reference=None, **fields):
    """The tokens that came from a cache, in a reply that must be right."""
    replies = ask(served.server, [tokens], 4, **fields)
    assert_parity(served, replies, reference)
    return replies[0]["cached_tokens"]


def flush(served):
    return served.server.text("/flush_cache?timeout=60", {})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), CONFIG)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prompts")


@pytest.fixture(scope="module")
def served(model, folder):
    with caching(model, folder) as served:
        yield served


def test_flush_keeps_the_files_and_says_so(served):
    tokens = prompt(700, seed=1)
    assert cached(served, tokens) == 0
    assert "prompt cache on disk is kept" in flush(served)
    assert cached(served, tokens) == 10 * BLOCK


@pytest.mark.parametrize("place", [70, 200, 333, 640])
def test_request_branches_far_behind_the_window(served, place):
    tokens = prompt(900, seed=place)
    cached(served, tokens)
    flush(served)
    assert cached(served, tokens[:place] + prompt(30)) == place // BLOCK * BLOCK
    # This starts from the middle of a block that is in the pool.
    assert cached(served, tokens) == 14 * BLOCK


def test_what_the_pool_has_evicted_comes_back(served):
    prompts = [prompt(800, seed=f"evicted {n}") for n in range(3)]
    assert [cached(served, tokens) for tokens in prompts * 2] == [0] * 3 + [12 * BLOCK] * 3


def test_long_reply_is_kept_too(served):
    tokens = prompt(50, seed=2)
    tokens += served.server.generate(tokens, 400)["output_ids"]
    flush(served)
    assert cached(served, tokens) >= 6 * BLOCK


def test_requests_that_overfill_the_pool_together_are_right(served):
    prompts = [prompt(500, seed=f"together {n}") for n in range(6)]
    ask(served.server, prompts, 1)
    replies = ask(served.server, prompts, 30)
    assert_parity(served, replies)
    assert min(reply["cached_tokens"] for reply in replies) >= 7 * BLOCK


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_salt_keeps_a_prompt_from_others(served, field):
    tokens = prompt(200, seed=field)
    found = []
    for salt in ("a", "b", None, "a"):
        found.append(cached(served, tokens, **{field: salt}))
        flush(served)
    assert found == [0, 0, 0, 3 * BLOCK]


@pytest.mark.parametrize("part", ["global", "sliding"])
def test_damaged_file_costs_only_time_and_is_written_again(served, folder, part):
    tokens = prompt(600, seed=part)
    cached(served, tokens[: 7 * BLOCK])
    earlier = set(folder.rglob(f"*.{part}"))
    cached(served, tokens)
    for file in set(folder.rglob(f"*.{part}")) - earlier:
        file.write_bytes(file.read_bytes()[:-4] + b"ruin")
    found = []
    for _ in range(2):
        flush(served)
        found.append(cached(served, tokens))
    assert found == [7 * BLOCK, 9 * BLOCK]


def test_second_server_gives_the_logprobs_of_a_cold_read(served, model, folder):
    """It has pools of another kind, and is ended with SIGKILL."""
    first, second = prompt(700, seed=3), prompt(700, seed=4)
    (cold,) = ask(served.server, [first])
    with caching(model, folder, **FIXED_POOLS) as other:
        (restored,) = ask(other.server, [first])
        assert (cached(other, second), cached(other, first[:300] + second[:9])) == (0, 4 * BLOCK)
    assert (restored["cached_tokens"], cached(served, second)) == (10 * BLOCK, 10 * BLOCK)
    assert restored["output_top_logprobs"] == cold["output_top_logprobs"]


def test_updated_weights_never_meet_the_old_keys(served, model, tmp_path):
    def change(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] *= -1

    def update(path, **fields):
        served.server.post("/update_weights_from_disk", {"model_path": str(path), **fields})

    tokens, changed = prompt(300, seed=5), write_model(tmp_path, CONFIG, change)
    cached(served, tokens[:200])
    try:
        # The pool keeps its old keys here, and what is computed from them must not be saved.
        update(changed, flush_cache=False)
        ask(served.server, [tokens])
        flush(served)
        assert cached(served, tokens, Reference(changed)) == 0
    finally:
        update(model)
    assert cached(served, tokens) == 3 * BLOCK


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ("--kv-cache-dtype", "int8"),
        ("--quantization", "int8"),
        ("--json-model-override-args", '{"rope_theta": 900}'),
        ("--tp-size", 2),
        ("--disable-hybrid-swa-memory",),
    ],
    ids=lambda flags: flags[0],
)
def test_other_settings_have_entries_of_their_own(served, model, folder, flags):
    tokens = prompt(300, seed=flags[0])
    cached(served, tokens)
    replies = []
    for _ in range(2):
        with caching(model, folder, *flags) as other:
            replies += ask(other.server, [tokens])
    assert [reply["cached_tokens"] for reply in replies] == [0, 4 * BLOCK]
    assert replies[0]["output_top_logprobs"] == replies[1]["output_top_logprobs"]


@pytest.mark.slow
def test_model_with_no_window_is_restored_within_the_bound(tmp_path):
    path = write_model(tmp_path / "model", {**COMMAND_R, "max_position_embeddings": 2048})
    with caching(path, tmp_path / "prompts", SGLANG_COHERE_PROMPT_CACHE_GB="0.0004") as served:
        cached(served, prompt(900))
        flush(served)
        assert cached(served, prompt(900)) == 5 * BLOCK
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.global")) <= 400_000


def test_entry_is_tied_to_the_image_and_to_the_adapters_content(tmp_path):
    path = write_model(tmp_path / "model", COMMAND_A_VISION)
    adapter = tmp_path / "adapter"

    def cached_with(served, seed, **fields):
        flush(served)
        text = served.processor.image_token + "x" * 150
        images = [data_url(picture(30, 30, seed))]
        reply = served.server.generate(text, 1, image_data=images, **fields)
        return reply["meta_info"]["cached_tokens"]

    found = []
    for seed in (0, 1, 0):
        shutil.rmtree(adapter, ignore_errors=True)
        write_and_merge_adapter(adapter, Reference(path).model, seed)
        flags = ["--lora-paths", f"a={adapter}", "--chunked-prefill-size", BLOCK]
        with caching(path, tmp_path / "prompts", *flags) as served:
            found.append([cached_with(served, 0, lora_path="a"), cached_with(served, seed)])
    assert found == [[0, 0], [0, 0], [2 * BLOCK, 2 * BLOCK]]


@pytest.mark.slow
def test_folder_that_cannot_be_made_costs_only_time(model, tmp_path):
    (tmp_path / "file").touch()
    with caching(model, tmp_path / "file") as served:
        assert [cached(served, prompt(200)), cached(served, prompt(200))] == [0, 199]
        assert served.server.log.count("cannot keep prompts") == 1


@pytest.mark.parametrize("flags", [("--pp-size", 2), ("--disable-radix-cache",)], ids=str)
def test_flag_that_rules_it_out_is_refused(model, tmp_path, flags):
    with pytest.raises(StartError, match=f"does not work with {flags[0]}"):
        contextlib.ExitStack().enter_context(caching(model, tmp_path, *flags))
