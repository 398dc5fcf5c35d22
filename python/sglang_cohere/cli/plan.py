"""`sglang-cohere plan`: what fits on given devices, and the command that launches it."""

import argparse
import contextlib
import json
import math
import re
import shlex
from collections.abc import Mapping
from typing import Any

from sglang_cohere.cli.plan_sizes import make_plan
from sglang_cohere.evals.results import stamped
from sglang_cohere.sizing.capacity import GIB, QUANTISED_BITS
from sglang_cohere.sizing.machine import this_machine

_USUAL_LENGTHS = (131072, 32768, 8192, 4096, 2048)
_USEFUL_LENGTH = 8192
# Memory is sold in binary units, whichever way they are spelt.
_GIB_IN = {"m": 1 / 1024, "g": 1, "t": 1024}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a folder, a config.json, a GGUF file or a model id")
    add("--memory", type=_memory, help="of each GPU, or in all with --cpu (this machine's)")
    add("--devices", type=_count, default=1, help="GPUs, or with --cpu ranks (1)")
    add("--cpu", action="store_true")
    add("--length", type=_count, help="a request's tokens, reply included (the whole context)")
    add("--pp-size", type=_count, default=1, help="pipeline stages among the devices (1)")
    add("--quantization", choices=QUANTISED_BITS, help="int8, int5 or int4 on a CPU, fp8 on a GPU")
    add("--weight-bits", type=_size, help="of a quantised checkpoint, scales included (its own)")
    add("--kv-cache-dtype", choices=("fp8_e4m3", "fp8_e5m2", "int8"))
    add("--attention-backend", help="a GPU's. aiter and torch_native fit far fewer requests")
    add("--reserve", type=_memory, help="GiB on each device for all but weights and KV cache")
    add("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> int:
    """Returns 1 when not one request fits."""
    gpus = 0
    if not args.memory:
        gpus, memory = this_machine(args.cpu)
        args = _changed(args, memory=memory, cpu=not gpus)
    plan = make_plan(args)
    if not plan["requests"]:
        plan["instead"] = _find_one_that_fits(args, gpus, plan["length"])
    print(json.dumps(stamped("plan", plan), indent=2) if args.json else _as_text(plan))
    return 0 if plan["requests"] else 1


def _find_one_that_fits(args: argparse.Namespace, gpus: int, length: int) -> dict[str, Any] | None:
    """Tries more of this machine's GPUs, narrower weights and shorter requests."""
    devices = [count for count in range(args.devices, gpus + 1) if count % args.pp_size == 0]
    widths = ["int8", "int5", "int4"] if args.cpu else ["fp8"]
    bits = QUANTISED_BITS.get(args.quantization, 16)
    widths = [args.quantization, *(width for width in widths if QUANTISED_BITS[width] < bits)]
    lengths = [length, *(n for n in _USUAL_LENGTHS if n < length)]
    ways = [(n, width, count) for width in widths for n in lengths for count in devices or [0]]
    # Rounding costs less than a very short context does.
    for tokens, width, count in sorted(ways, key=lambda way: way[0] < min(length, _USEFUL_LENGTH)):
        # Not every number of GPUs divides the heads, and a checkpoint may be quantised already.
        with contextlib.suppress(ValueError):
            changes = {"length": tokens, "quantization": width, "devices": count or args.devices}
            if (plan := make_plan(_changed(args, **changes)))["requests"]:
                return plan
    return None


def _changed(args: argparse.Namespace, **changes: Any) -> argparse.Namespace:
    return argparse.Namespace(**vars(args) | changes)


def _as_text(plan: Mapping[str, Any]) -> str:
    sizes = {"Memory": "device", "Weights": "weight", "KV cache": "kv", "Reserved": "reserved"}
    lines = ["On each device:"]
    lines += [f"  {label:9}{plan[f'{key}_bytes'] / GIB:8.2f} GiB" for label, key in sizes.items()]
    if not plan["requests"]:
        lines.append(f"Not one request of {plan['length']:,} tokens fits.")
        if not plan["instead"]:
            return "\n".join([*lines, "This model needs more memory than that."])
        return "\n".join([*lines, "", "This does fit.", _as_text(plan["instead"])])
    lines.append(
        f"Requests of {plan['length']:,} tokens that fit at once: {plan['requests']:,} "
        f"({plan['requests_in_a_plain_pool']:,} if every layer kept every token)"
    )
    if plan["requests_by_default"] >= plan["requests"]:
        lines.append("As many fit without the two --max flags below, and then more short ones do.")
    else:
        lines.append(f"Without the two --max flags below, {plan['requests_by_default']:,} fit.")
    return "\n".join([*lines, "", f"python -m sglang.launch_server {shlex.join(plan['flags'])}"])


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def _size(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _memory(text: str) -> float:
    """The GiB in `24`, `24GB`, `24 GiB` or `24564MiB`."""
    if not (found := re.fullmatch(r"([\d.e+]+) *(?:([mgt])i?b?)?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text} is not a size, such as 24 or 24GB")
    return _size(found[1]) * _GIB_IN[found[2] or "g"]
