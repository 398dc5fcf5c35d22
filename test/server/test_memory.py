import contextlib
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from harness.speed.memory import PeakMemory, anonymous_bytes
from harness.speed.occupancy import held_at_once
from sglang_cohere.cli.main import run
from sglang_cohere.evals.random_model import R7B_EIGHTH, SMALL, write_random_model
from sglang_cohere.evals.server import serve
from sglang_cohere.sizing.capacity import Deployment
from sglang_cohere.sizing.pool_plan import CHAIN_TOKENS, SlidingNeeds
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.names import checkpoint_shapes
from sglang_cohere.weights.shards import Stage
from support.host.resolving import resolve
from support.models import SEVEN_LAYERS, write_config, write_model
from support.parity import ask, assert_parity, prompt
from support.servers import CHUNK, FIXED_POOLS, serving
from support.warm_launcher import COLD


def test_one_server_holds_many_long_requests_and_then_many_short_ones(tmp_path):
    config = {**SMALL, "sliding_window": 256, "max_position_embeddings": 8192}
    flags = ["--max-total-tokens", 8192, "--chunked-prefill-size", 128]
    with serving(write_model(tmp_path, config), "float32", *flags) as served:
        server = served.server
        plain_tokens = server.memory_usage()["kvcache"] * 2**30 / (4 * 2 * 48 * 4)
        assert held_at_once(server, 2048, 10, seed=0) >= 2.5 * (plain_tokens // 2048)
        assert held_at_once(server, 200, 40, seed=1) >= 0.95 * (plain_tokens // 216)
        assert held_at_once(server, 2048, 10, seed=2) >= 2.5 * (plain_tokens // 2048)
        ids = prompt(int(plain_tokens) + 500)
        assert_parity(served, ask(server, [ids, prompt(30)], 4))


@pytest.mark.parametrize(
    "env", [{}, pytest.param(FIXED_POOLS, marks=pytest.mark.slow)], ids=["shared", "fixed"]
)
def test_resident_memory_follows_what_the_cache_holds(tmp_path, env):
    # A token takes 16 KiB, so one context takes 2 GiB.
    config = {**SMALL, "sliding_window": 4096, "max_position_embeddings": 131072, "head_dim": 256}
    with serve(write_model(tmp_path, config), "--dtype", "float32", env=env) as server:
        assert server.memory_usage()["kvcache"] > 2
        server.generate(prompt(500), 1)
        server.flush_cache()
        idle = anonymous_bytes(server.pid)
        assert idle < 2**31
        server.generate([prompt(500, seed) for seed in range(32)], 1)
        held = 32 * 500 * 2**14
        assert 0.85 * held < anonymous_bytes(server.pid) - idle < 1.3 * held
        if env != FIXED_POOLS:  # Only the shared budget gives pages back.
            server.flush_cache()
            server.generate(prompt(5), 1)
            assert anonymous_bytes(server.pid) - idle < 0.2 * held


@pytest.mark.parametrize(
    ("flags", "is_shared"),
    [
        ([], True),
        (["--speculative-algorithm", "NGRAM", "--max-running-requests", 2], True),
        (["--swa-full-tokens-ratio", 0.5], False),
        (["--disable-hybrid-swa-memory"], False),
        (["--pp-size", 2], False),
    ],
)
def test_flags_that_need_fixed_pools_get_them(tmp_path, flags, is_shared):
    assert resolve(write_config(tmp_path, SMALL), *flags)["shares_kv"] == is_shared


def test_shared_budget_is_refused_by_name_where_it_cannot_be_had(tmp_path):
    with pytest.raises(ValueError, match="--enable-unified-memory does not work with --pp-size"):
        resolve(write_config(tmp_path, SMALL), "--enable-unified-memory", "--pp-size", 2)


def test_fixed_pools_give_short_requests_nine_tenths_of_a_plain_pool(tmp_path):
    with serving(write_model(tmp_path, SMALL), "float32", env=FIXED_POOLS) as served:
        usage = served.server.memory_usage()
        (gain,) = re.findall(r"\(([\d.]+)x\) with --max-running-requests 1 ", served.server.log)
        assert_parity(served, ask(served.server, [prompt(40)]))
    plain_pool = (usage["token_capacity"] + 3 * usage["token_capacity_swa"]) / 4
    assert 0.9 <= usage["token_capacity_swa"] / plain_pool < 0.91
    # The most is for all of the sliding pool's bytes to go to the global pool.
    assert 2 < float(gain) <= round(4 * plain_pool / usage["token_capacity"], 1)


def test_default_request_limit_keeps_the_table_of_slots_small(plain):
    assert "max_running_requests=128," in plain.server.log


def test_request_limit_sizes_the_sliding_pool_in_windows(tight):
    usage = tight.server.memory_usage()
    windows = 4 * SMALL["sliding_window"]
    assert usage["token_capacity"] == 512
    assert windows + CHUNK <= usage["token_capacity_swa"] <= 2 * windows + CHUNK


def test_long_context_takes_a_third_and_serves_more_than_the_sliding_pool_holds(tmp_path):
    config = {**SMALL, "sliding_window": 4096, "max_position_embeddings": 131072, "head_dim": 64}
    flags = ["--max-total-tokens", 131072, "--max-running-requests", 1]
    path = write_model(tmp_path, config)
    with serving(path, "float32", *flags, "--chunked-prefill-size", 4096) as served:
        usage = served.server.memory_usage()
        full_length_gigabytes = 131072 * 4 * 2 * (2 * 64) * 4 / 2**30
        print(f"kvcache: {usage['kvcache'] / full_length_gigabytes:.3f} of full length")
        assert usage["token_capacity"] == 131072
        assert usage["kvcache"] <= full_length_gigabytes / 3

        spec = parse_spec(config)
        needs = SlidingNeeds(window=4096, chunk_tokens=4096, step_tokens=CHAIN_TOKENS)
        plan = Deployment(spec, 1, (stage := Stage(spec, range(4)),), needs, kv_bytes=4)
        assert plan.sliding_tokens(1, 131072) == usage["token_capacity_swa"]
        planned = plan.cache_bytes(stage, 1, 131072) / 2**30
        assert planned == pytest.approx(usage["kvcache"], abs=0.01)

        ids = prompt(usage["token_capacity_swa"] + 500)
        cold, warm = (ask(served.server, [ids + tail], 4)[0] for tail in ([], [9] * 20))
        assert warm["cached_tokens"] >= len(ids)
        assert_parity(served, [cold, warm])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [["--devices", "2"], ["--devices", "2", "--pp-size", "2"]])
def test_command_that_plan_prints_makes_the_pools_that_it_promised(tmp_path, capsys, ranks):
    path = write_model(tmp_path, {**SEVEN_LAYERS, "sliding_window": 300, "head_dim": 128})
    flags = ["--cpu", "--memory", "1", "--reserve", "0.25", "--length", "500", *ranks]
    assert run(["plan", str(path), "--json", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    with serve(*plan["flags"][1:]) as server:
        usage = server.memory_usage()
    assert usage["token_capacity"] == plan["global_tokens"] > plan["sliding_tokens"]
    assert usage["token_capacity_swa"] == plan["sliding_tokens"]
    # The first stage answers, and holds less than the second.
    assert 0.7 * plan["kv_bytes"] < usage["kvcache"] * 2**30 < 1.03 * plan["kv_bytes"]


@pytest.mark.slow
def test_users_ratio_wins(tmp_path):
    flags = ["--swa-full-tokens-ratio", 0.5, "--max-running-requests", 1, "--disable-radix-cache"]
    with serve(write_model(tmp_path, SMALL), *flags, "--max-total-tokens", 20000) as server:
        assert server.memory_usage()["token_capacity_swa"] == 10000


@pytest.mark.slow
def test_lone_request_with_a_long_prompt_and_a_long_reply_is_never_retracted(tmp_path):
    path = write_model(tmp_path, {**SMALL, "sliding_window": 300, "max_position_embeddings": 4096})
    flags = ["--max-running-requests", 1, "--chunked-prefill-size", 128]
    with serving(path, "float32", *flags) as served:
        for length in (1000, 1290):
            replies = ask(served.server, [prompt(1290)[:length]], 800)
            assert replies[0]["num_retractions"] == 0
            assert_parity(served, replies)


@pytest.mark.parametrize("forks", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_servers_processes_share_what_they_import(tmp_path, forks):
    env = {**COLD, "SGLANG_COHERE_FORK": str(int(forks))}
    memory = PeakMemory()
    with serving(write_model(tmp_path, SMALL), "float32", env=env) as served:
        assert_parity(served, ask(served.server, [prompt(40)]))
        memory.sample()
        apart = memory.bytes
        memory.count_sharing()
        assert ("imports SGLang again, because SGLANG_COHERE_FORK" in served.server.log) != forks
    assert (memory.bytes < 0.7 * apart) == forks


def test_forked_child_computes_after_its_parent_has():
    code = """
import multiprocessing, torch
from sglang_cohere.host.cpu.forking import start_by_forking

def compute():
    torch.set_num_threads(2)
    torch.ones(10**6).exp()

compute()
start_by_forking()
(child := multiprocessing.Process(target=compute, daemon=True)).start()
child.join(30)
print(child.exitcode)
"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"0\n"


def scheduler_anonymous_bytes(root):
    sizes = [0]
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError, TypeError):
            if process.name().startswith("sglang::schedul"):
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes.append(int(re.search(r"RssAnon:\s+(\d+)", status)[1]) * 1024)
    return sizes


@pytest.mark.slow
def test_loading_never_holds_a_second_copy_of_the_weights(plain, tmp_path):
    config = {**R7B_EIGHTH, "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 4096}
    shapes = checkpoint_shapes(parse_spec(config))
    sizes = {name: 2 * shape[0] * (*shape, 1)[1] for name, shape in shapes.items()}
    weights = sum(sizes.values())
    layer = sum(size for name, size in sizes.items() if ".layers.0." in name)
    path = write_random_model(tmp_path / "model", config)
    without_weights = max(scheduler_anonymous_bytes(psutil.Process(plain.server.pid)))

    samples = []
    done = threading.Event()

    def watch():
        while not done.wait(0.02):
            samples.extend(scheduler_anonymous_bytes(psutil.Process()))

    threading.Thread(target=watch, daemon=True).start()
    try:
        with serve(
            path,
            "--max-total-tokens",
            600,
            "--context-length",
            512,
            "--json-model-override-args",
            '{"sliding_window": 64}',
        ):
            pass
    finally:
        done.set()
    growth = max(samples) - without_weights
    print(f"weights {weights / 2**20:.0f} MiB, growth {growth / 2**20:.0f} MiB")
    assert 0.8 * weights < growth <= 1.15 * weights + layer
