"""A start from packed weights on disk gives the same numbers as one from the checkpoint."""

import shutil

import pytest
import torch
from transformers import AutoProcessor

from sglang_cohere.evals.pictures import data_url, picture
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve
from sglang_cohere.settings import PACKED_CACHE
from support.checkpoints.gguf_models import write_gguf
from support.models import BLOCKY, COMMAND_A_PLUS, soften, write_model
from support.parity import ask, assert_parity, prompt
from support.servers import serving

MAPS = "sglang-cohere maps the packed weights"
WROTE = "GB of packed weights to"


def logprobs(server):
    (reply,) = ask(server, [prompt(40)], 4, prompt_logprobs=True)
    return reply["input_top_logprobs"], reply["output_top_logprobs"]


def start(path, cache, *flags, probe=logprobs):
    """How many ranks mapped an entry, how many wrote one, and what the probe saw."""
    with serve(path, *flags, is_admin=True, env={PACKED_CACHE.name: str(cache)}) as server:
        return server.log.count(MAPS), server.log.count(WROTE), probe(server)


def test_int4_with_experts_and_a_tower(tmp_path):
    def seeing(server):
        fields = {"return_logprob": True, "image_data": [data_url(picture(60, 30))]}
        reply = server.generate(image_token + " and?", 8, **fields)
        return reply["meta_info"]["output_token_logprobs"]

    path = write_model(tmp_path / "model", COMMAND_A_PLUS)
    image_token = AutoProcessor.from_pretrained(path).image_token
    launch = (path, tmp_path / "cache", "--quantization", "int4")
    *first, expected = start(*launch, probe=seeing)
    assert first == [0, 1]
    (entry,) = launch[1].iterdir()
    modes = [path.stat().st_mode & 0o777 for path in (entry.parent, entry, *entry.iterdir())]
    assert modes == [0o700, 0o700, 0o400, 0o400]
    assert start(*launch, probe=seeing) == (1, 0, expected)


def test_quantised_checkpoint_which_then_takes_an_update(exported, tmp_path):
    def around_update(server):
        shutil.rmtree(next(tmp_path.iterdir()))  # As another start does, to make room.
        before = logprobs(server)
        assert server.post("/update_weights_from_disk", {"model_path": str(path)})["success"]
        assert logprobs(server) == before
        return before

    path = exported / "gptq-4-act-order"
    *_, expected = start(path, tmp_path)
    launch = (path, tmp_path, "--context-length", 100)
    assert start(*launch, probe=around_update) == (1, 0, expected)


@pytest.mark.slow
def test_gguf_file_with_tables_grids_and_two_levels_of_scales(tmp_path, own_cache):
    source = write_model(tmp_path / "source", BLOCKY, soften)
    kinds = ["Q4_K", "F16", "IQ4_XS", "Q6_K", "BF16", "Q2_K", "IQ2_S", "IQ3_XXS"]
    file = write_gguf(source, tmp_path / "model.gguf", kinds)
    *switched_off, expected = start(file, 0)
    assert switched_off == [0, 0]
    assert start(file, tmp_path / "packed") == (0, 1, expected)
    assert start(file, tmp_path / "packed") == (1, 0, expected)


@pytest.mark.slow
def test_scales_of_an_fp8_cache_are_kept(tmp_path):
    def add_scales(tensors):
        for layer in range(SMALL["num_hidden_layers"]):
            tensors[f"model.layers.{layer}.self_attn.k_scale"] = torch.tensor(0.013)

    path = write_model(tmp_path / "model", SMALL, add_scales)
    launch = (path, tmp_path / "cache", "--kv-cache-dtype", "fp8_e4m3")
    *_, expected = start(*launch)
    assert start(*launch) == (1, 0, expected)


@pytest.mark.slow
@pytest.mark.parametrize("parted", ["--tp-size", "--pp-size"])
def test_ranks_calibrate_again_together_when_one_has_lost_its_entry(tmp_path, parted):
    cache = tmp_path / "cache"
    launch = (write_model(tmp_path / "model", SMALL), cache, "--quantization", "int4", parted, 2)
    *_, expected = start(*launch)
    assert start(*launch) == (2, 0, expected)
    shutil.rmtree(next(cache.iterdir()))
    assert start(*launch) == (0, 2, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "ranks"), [("int8", 1), ("int4", 2)])
def test_of_two_first_starts_at_once_only_one_packs(tmp_path, quantization, ranks):
    path = write_model(tmp_path / "model", {**SMALL, "vocab_size": 100_000})
    launch = (path, "--quantization", quantization, "--tp-size", ranks)
    options = {"env": {PACKED_CACHE.name: str(tmp_path / "cache")}, "wait": False}
    with serve(*launch, **options) as one, serve(*launch, **options) as other:
        one.wait_until_ready(600)
        other.wait_until_ready(600)
        counts = {(server.log.count(MAPS), server.log.count(WROTE)) for server in (one, other)}
        assert counts == {(0, ranks), (ranks, 0)}
        assert logprobs(one) == logprobs(other)
    assert len(list((tmp_path / "cache").iterdir())) == ranks


@pytest.mark.slow
def test_checkpoint_that_was_trained_further_serves_its_new_weights(tmp_path):
    path = write_model(tmp_path / "model", SMALL)
    start(path, tmp_path / "cache", "--dtype", "float32")
    write_model(path, SMALL, soften)
    with serving(path, "float32", env={PACKED_CACHE.name: str(tmp_path / "cache")}) as served:
        assert "has changed" in served.server.log
        assert_parity(served, ask(served.server, [prompt(40)]))
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.slow
def test_folder_that_cannot_be_written_costs_only_a_warning(tmp_path):
    path = write_model(tmp_path, SMALL)
    with serving(
        path, "float32", env={PACKED_CACHE.name: str(path / "config.json" / "cache")}
    ) as served:
        assert "cannot keep the packed weights" in served.server.log
        assert_parity(served, ask(served.server, [prompt(40)]))
