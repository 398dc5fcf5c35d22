"""Tensor, pipeline and data parallelism on real CPU ranks."""

import os
import re

import psutil
import pytest

from harness.gpu.collectives import count_all_reduces
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve_stock
from support.models import COMMAND_R, SEVEN_LAYERS, soften, write_model
from support.parity import INT4_MEAN_ERROR, ask, assert_matches, assert_parity, errors, prompt
from support.servers import CHUNK, serving

slow = pytest.mark.slow


def assert_cores_are_shared(server, ranks):
    children = psutil.Process(server.pid).children(recursive=True)
    cpus = [set(child.cpu_affinity()) for child in children if "schedul" in child.name()]
    assert len(cpus) == ranks
    assert set().union(*cpus) == os.sched_getaffinity(0)
    siblings = psutil.cpu_count() // psutil.cpu_count(logical=False)
    assert sum(map(len, cpus)) == max(len(os.sched_getaffinity(0)), ranks * siblings)


@pytest.mark.parametrize(
    ("kv_heads", "backend"),
    [
        (1, "cohere_cpu"),
        pytest.param(2, "cohere_cpu", marks=slow),
        (1, "torch_native"),
    ],
)
def test_two_ranks_match_with_one_all_reduce_a_layer(tmp_path, kv_heads, backend):
    """With qk-norm and an untied head."""
    path = write_model(tmp_path, {**COMMAND_R, "num_key_value_heads": kv_heads})
    with serving(path, "float32", "--tp-size", 2, "--attention-backend", backend) as served:
        assert_matches(served)
        assert_cores_are_shared(served.server, 2)
        # The embedding has one too.
        assert count_all_reduces(served.server, prompt(4)) == COMMAND_R["num_hidden_layers"] + 1


@slow
def test_sglangs_own_class_makes_two_all_reduces_a_layer(tmp_path):
    config = {**SMALL, "hidden_size": 96, "head_dim": 16}
    with serve_stock(write_model(tmp_path, config), "--tp-size", 2) as server:
        assert count_all_reduces(server, prompt(4)) == 2 * config["num_hidden_layers"] + 1


def test_stages_with_unequal_layers_and_a_tied_head_match(staged):
    assert_matches(staged)
    assert_cores_are_shared(staged.server, 2)


def test_stages_agree_on_their_pools(staged):
    first, second = re.findall(r"KV pool: \S+ tokens in global layers, \S+", staged.server.log)
    assert first == second


@slow
def test_stages_of_two_ranks_each_match_on_prefix_hits_and_reused_slots(tmp_path):
    flags = ["--tp-size", 2, "--pp-size", 2, "--max-running-requests", 2]
    flags += ["--chunked-prefill-size", CHUNK]
    with serving(write_model(tmp_path, SEVEN_LAYERS), "float32", *flags) as served:
        assert_matches(served)
        assert_cores_are_shared(served.server, 4)
        assert_parity(served, ask(served.server, [prompt(150, seed) for seed in range(6)], 10))


@slow
def test_int4_on_a_stage_with_no_global_layer(tmp_path):
    path = write_model(tmp_path, {**SMALL, "num_hidden_layers": 5}, soften)
    with serving(path, "bfloat16", "--pp-size", 2, "--quantization", "int4") as served:
        assert "a pipeline stage has only one kind of layer" in served.server.log
        replies = ask(served.server, [prompt(40)], prompt_logprobs=True)
    assert errors(served.reference, replies).mean() < INT4_MEAN_ERROR


@slow
def test_two_replicas_both_answer_and_share_the_machine(tmp_path):
    path = write_model(tmp_path, {**SMALL, "max_position_embeddings": 2**20})
    flags = ["--dp-size", 2, "--mem-fraction-static", 0.2, "--max-running-requests", 1]
    free = psutil.virtual_memory().available
    with serving(path, "float32", *flags) as served:
        replies = [ask(served.server, [prompt(40, seed)])[0] for seed in range(4)]
        assert {reply["dp_rank"] for reply in replies} == {0, 1}
        assert_parity(served, replies)
        assert_cores_are_shared(served.server, 2)
        states = served.server.get("/server_info")["internal_states"]
    pools = [state["memory_usage"]["kvcache"] * 2**30 for state in states]
    assert 0.1 * free < sum(pools) < 0.2 * free
    assert max(pools) < 1.5 * min(pools)
