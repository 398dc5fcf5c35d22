"""Runs the soak, watches the server's pools and memory, and judges the whole."""

import argparse
import collections
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from harness.soak.model import ADAPTERS, SoakModel
from harness.soak.traffic import POOL_TOKENS, Traffic
from sglang_cohere.evals.results import write_result
from sglang_cohere.evals.server import Server, serve
from sglang_cohere.settings import PROMPT_CACHE

# Together they ask for several times what the pools hold.
_CLIENTS = 48
_MAX_GROWTH = 1.01
# A shorter run is all warm-up.
_MIN_MINUTES_FOR_MEMORY = 10
_FULL = 0.9
_FLAGS = {
    "--dtype": "float32",
    "--max-total-tokens": POOL_TOKENS,
    "--chunked-prefill-size": 128,
    "--schedule-conservativeness": 0.1,
    "--max-loras-per-batch": 3,
    "--decode-log-interval": 1,
}
_SETTINGS = {"SGLANG_VLM_CACHE_SIZE_MB": "1", "SGLANG_SWA_EVICTION_INTERVAL": "8"}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 after any fault."""
    parser = argparse.ArgumentParser(description="Other flags go to the launcher.")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--checked-share", type=float, default=0.1, help="of replies (0.1)")
    parser.add_argument("--restarts", type=int, default=0, help="any puts a prompt cache on disk")
    parser.add_argument("--json", type=Path, default=Path("results/soak.json"))
    args, flags = parser.parse_known_args(argv)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        model = SoakModel(Path(folder))
        flags = [*(part for flag in _FLAGS.items() for part in map(str, flag)), *flags]
        flags += ["--enable-metrics", "--lora-paths", *(f"{n}={model.path / n}" for n in ADAPTERS)]
        env = {**_SETTINGS, PROMPT_CACHE.name: f"{folder}/prompts" if args.restarts else "0"}
        lives = []
        for _ in range(1 + args.restarts):
            # Each server is ended with SIGKILL, and the next gets the same requests.
            with serve(model.path, *flags, is_admin=True, env=env) as server:
                traffic = Traffic(server.url, model, args.checked_share)
                lives.append(soak(server, traffic, args.minutes / (1 + args.restarts)))
    result = _whole(lives)
    write_result(args.json, "soak", result)
    print(*(f"{name}: {value}" for name, value in result.items()), sep="\n")
    return 1 if result["faults"] else 0


def _whole(lives: list[dict[str, Any]]) -> dict[str, Any]:
    """The figures of memory and of the pools are the last server's."""
    counts = sum(
        (collections.Counter(life["counts"]) for life in lives), collections.Counter[str]()
    )
    faults = [fault for life in lives for fault in life["faults"]]
    if len(lives) > 1 and not counts["restored"]:
        faults.append("No prompt came from the disk")
    return lives[-1] | {
        "minutes": sum(life["minutes"] for life in lives),
        "counts": dict(counts),
        "largest_error": max(life["largest_error"] for life in lives),
        "faults": faults,
    }


def soak(server: Server, traffic: Traffic, minutes: float) -> dict[str, Any]:
    stop = threading.Event()
    end = time.monotonic() + 60 * minutes
    clients = [
        threading.Thread(target=traffic.send_until, args=(stop, seed), daemon=True)
        for seed in range(_CLIENTS)
    ]
    for client in clients:
        client.start()
    memory = []
    is_shared = server.get("/server_info")["enable_unified_memory"]
    filled = {"global": 0, "sliding": 0}
    try:
        while not stop.wait(0.5) and time.monotonic() < end:
            memory.append(_resident_bytes(server))
            used = _gauges(server, "full_token_usage", "swa_token_usage")
            # Where the layers share a budget, each share is of the whole.
            if (sum(used) if is_shared else max(used)) > _FULL:
                filled["global" if used[0] > used[1] else "sliding"] += 1
        stop.set()
        for client in clients:
            client.join()
        held = _held_slots(server)
    except RuntimeError as error:
        raise RuntimeError(f"{error} The server's log ends:\n{server.log[-3000:]}") from error
    result: dict[str, Any] = {"minutes": minutes, "counts": dict(traffic.counts)}
    result |= {"largest_error": traffic.largest_error, "times_seen_full": filled}
    result |= {"held_slots": held, "resident_mib": _medians(memory)}
    return {**result, "faults": traffic.faults or faults_of(result)}


def faults_of(result: dict[str, Any]) -> list[str]:
    _, warm, *_, last = result["resident_mib"]
    is_long = result["minutes"] >= _MIN_MINUTES_FOR_MEMORY
    checks = {
        "KV slots are still held": any(result["held_slots"]),
        f"Memory grew from {warm} to {last} MiB": is_long and last > _MAX_GROWTH * warm,
        "No request was retracted": not result["counts"].get("retracted"),
        "A pool never filled": not all(result["times_seen_full"].values()),
    }
    return [fault for fault, is_so in checks.items() if is_so]


def _held_slots(server: Server) -> list[float]:
    """The slots still held in each pool, with no request running and an empty prefix cache."""
    server.flush_cache()
    for _ in range(40):  # An idle scheduler renews its gauges every 30 seconds.
        held = [
            sum(_gauges(server, f"{pool}_used_tokens", f"{pool}_evictable_tokens"))
            for pool in ("kv", "swa")
        ]
        if not any(held):
            break
        time.sleep(1)
    return held


def _gauges(server: Server, *names: str) -> list[float]:
    values = dict(re.findall(r"^sglang:(\w+)\{.*\} (\S+)$", server.text("/metrics"), re.MULTILINE))
    return [float(values.get(name, "nan")) for name in names]


def _resident_bytes(server: Server) -> int:
    launcher = psutil.Process(server.pid)
    return sum(one.memory_info().rss for one in (launcher, *launcher.children(recursive=True)))


def _medians(samples: list[int], parts: int = 6) -> list[int]:
    """The median memory in each sixth of the run, in MiB. The first is the warm-up."""
    size = len(samples) // parts
    runs = (samples[part * size : (part + 1) * size] or [0] for part in range(parts))
    return [round(statistics.median(run) / 2**20) for run in runs]
