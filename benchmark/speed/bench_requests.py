"""What a large request costs everyone else: the event loop's longest pause, and memory.

Each body is sent at its usual size and at ten times that, to a running server on this machine.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import requests

_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
_MIB = 2**20


def history(calls: int) -> dict[str, Any]:
    messages: list[Any] = [{"role": "user", "content": "Go on."}]
    for number in map(str, range(calls)):
        call = {"id": number, "type": "function", "function": {"name": "f", "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": number, "content": "Done."})
    return {"messages": messages, "tools": _TOOLS}


def brackets(size: float) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": "<" * int(size * _MIB)}]}


def measure(url: str, route: str, body: dict[str, Any], server: psutil.Process) -> str:
    data = json.dumps({"model": "any", "max_tokens": 1, **body})
    headers = {"Content-Type": "application/json"}
    before = peak = server.memory_info().rss
    pause = 0.0
    started = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(requests.post, url + route, data, headers=headers, timeout=600)
        while not reply.done():
            asked = time.perf_counter()
            requests.get(f"{url}/ping", timeout=600)
            pause = max(pause, time.perf_counter() - asked)
            peak = max(peak, server.memory_info().rss)
            time.sleep(0.005)
    seconds = time.perf_counter() - started
    return (
        f"{reply.result().status_code} after {seconds:.2f} s, longest pause {pause:.2f} s, "
        f"{(peak - before) / _MIB:.0f} MiB more memory"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pid", type=int, help="the process id of the server's launcher")
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    args = parser.parse_args()
    server = psutil.Process(args.pid)
    bodies = {f"{n} calls": history(n) for n in (1, 200, 2000)}
    bodies |= {f"{size} MiB of <": brackets(size) for size in (1.2, 12, 120)}
    for route in ("/v1/chat/completions", "/v2/chat", "/v1/tokenize"):
        for name, body in bodies.items():
            print(f"{route}, {name}: {measure(args.url, route, body, server)}", flush=True)


if __name__ == "__main__":
    main()
