"""`sglang-cohere plan`: what fits on given devices, and the command that launches it."""

import argparse
import dataclasses
import json
import math
import shlex
from collections.abc import Mapping
from typing import Any

from sglang_cohere.evals.results import stamped
from sglang_cohere.host.model.windows import keeps_hybrid_pool, window_arguments
from sglang_cohere.sizing.capacity import GIB, QUANTISED_BITS, Deployment, Widths, gpu_reserve
from sglang_cohere.sizing.pool_plan import SlidingNeeds
from sglang_cohere.spec import ModelSpec, parse_spec
from sglang_cohere.weights.config_file import read_config
from sglang_cohere.weights.quantization import stored_quantization
from sglang_cohere.weights.shards import Shard, Stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a folder, a config.json, a GGUF file or a model id")
    add("--memory", type=_size, required=True, help="GiB on each GPU, or in all with --cpu")
    add("--devices", type=_count, default=1, help="GPUs, or with --cpu ranks (1)")
    add("--cpu", action="store_true")
    add("--length", type=_count, help="a request's tokens, reply included (the whole context)")
    add("--pp-size", type=_count, default=1, help="pipeline stages among the devices (1)")
    add("--quantization", choices=QUANTISED_BITS, help="int8 or int4 on a CPU, fp8 on a GPU")
    add("--weight-bits", type=_size, help="of a quantised checkpoint, scales included")
    add("--kv-cache-dtype", choices=("fp8_e4m3", "fp8_e5m2"))
    add("--attention-backend", help="a GPU's. AMD's default, aiter, fits far fewer requests")
    add("--reserve", type=_size, help="GiB on each device for all but weights and KV cache")
    add("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> int:
    """Returns 1 when not one request fits."""
    plan = make_plan(args)
    if not args.cpu and not args.attention_backend:
        on_amd = argparse.Namespace(**{**vars(args), "attention_backend": "aiter"})
        plan["requests_with_aiter"] = make_plan(on_amd)["requests"]
    print(json.dumps(stamped("plan", plan), indent=2) if args.json else _as_text(plan))
    return 0 if plan["requests"] else 1


def make_plan(args: argparse.Namespace) -> dict[str, Any]:
    config = read_config(args.model)
    spec = parse_spec(config)
    length = args.length or spec.context_length
    if length > spec.context_length and not spec.rotary_only_in_window:
        raise ValueError(f"--length {length} exceeds this model's {spec.context_length} positions.")
    deployment = _deployment(args, spec, config)
    memory = args.memory / args.devices if args.cpu else args.memory
    reserve = args.reserve or _reserve(args, deployment, memory, length)
    room = int((memory - reserve) * GIB)
    requests = deployment.requests_that_fit(length, room)
    stages = deployment.stages
    return {
        "length": length,
        "requests": requests,
        "requests_in_a_plain_pool": deployment.requests_that_fit(length, room, plain=True),
        "device_bytes": int(memory * GIB),
        "reserved_bytes": int(reserve * GIB),
        "weight_bytes": max(map(deployment.weight_bytes, stages)),
        "kv_bytes": max(deployment.cache_bytes(s, max(requests, 1), length) for s in stages),
        "global_tokens": requests * length,
        "sliding_tokens": deployment.sliding_tokens(requests, length),
        "flags": _flags(args, deployment, requests, length) if requests else None,
    }


def _deployment(args: argparse.Namespace, spec: ModelSpec, config: Mapping[str, Any]) -> Deployment:
    if args.devices % args.pp_size or args.pp_size > len(spec.layers):
        raise ValueError(
            f"--pp-size {args.pp_size} must divide the {args.devices} devices, and be at most "
            f"the {len(spec.layers)} layers."
        )
    if args.quantization and args.cpu == (args.quantization == "fp8"):
        raise ValueError("--quantization is int8 or int4 with --cpu, and fp8 without it.")
    if args.cpu and args.attention_backend:
        raise ValueError("--attention-backend is for a GPU. Drop it, or drop --cpu.")
    if args.attention_backend:
        # This refuses an unknown backend.
        window_arguments(1, args.attention_backend, args.attention_backend)
    if not args.weight_bits and stored_quantization(config, args.model):
        raise ValueError(
            "This checkpoint is quantised. Give --weight-bits, such as 4.25 for GPTQ or AWQ, 4.5 "
            "for MLX 4-bit or NF4, 4.9 for Q4_K_M, or 8 for FP8."
        )
    ranks = Shard.of(spec, 0, args.devices // args.pp_size).ranks
    widths = Widths.under(args.quantization, args.cpu)
    if args.weight_bits:
        widths = dataclasses.replace(widths, matrix=args.weight_bits)
    return Deployment(
        spec,
        ranks,
        _stages(spec, args.pp_size),
        SlidingNeeds(
            # Some GPU attention backends keep one more key than the window.
            window=(spec.window or 0) + (not args.cpu),
            chunk_tokens=512 if args.cpu else 2048 if args.memory < 35 else 4096,
            chunks_in_flight=args.pp_size if args.cpu or args.pp_size > 1 else 2,
        ),
        kv_bytes=1 if args.kv_cache_dtype else 2,
        widths=widths,
        hybrid_pool=keeps_hybrid_pool(args.attention_backend),
    )


def _stages(spec: ModelSpec, count: int) -> tuple[Stage, ...]:
    if count == 1:
        return (Stage(spec, range(len(spec.layers))),)
    from sglang_cohere.host.model.stages import stages_of  # Importing SGLang takes seconds.

    return stages_of(spec, count)


def _reserve(args: argparse.Namespace, plan: Deployment, memory: float, length: int) -> float:
    if args.cpu:
        # SGLang's processes with a 256,000-token tokenizer, and its default fraction there.
        return 3.5 + 0.05 * memory
    context = max(length, plan.spec.context_length)
    return gpu_reserve(plan.spec, memory, plan.needs.chunk_tokens, context, args.attention_backend)


def _flags(args: argparse.Namespace, plan: Deployment, requests: int, length: int) -> list[str]:
    values = {
        "model-path": args.model.removesuffix("config.json").rstrip("/") or ".",
        "tp-size": plan.ranks > 1 and plan.ranks,
        "pp-size": args.pp_size > 1 and args.pp_size,
        "quantization": args.quantization,
        "attention-backend": args.attention_backend,
        "kv-cache-dtype": args.kv_cache_dtype,
        "context-length": length > plan.spec.context_length and length,
        "max-running-requests": requests,
        "max-total-tokens": requests * length,
        "chunked-prefill-size": plan.needs.chunk_tokens,
    }
    return [str(word) for name, value in values.items() if value for word in (f"--{name}", value)]


def _as_text(plan: Mapping[str, Any]) -> str:
    sizes = {"Memory": "device", "Weights": "weight", "KV cache": "kv", "Reserved": "reserved"}
    lines = ["On each device:"]
    lines += [f"  {label:9}{plan[f'{key}_bytes'] / GIB:8.2f} GiB" for label, key in sizes.items()]
    if not plan["requests"]:
        advice = "Add devices, or try --quantization, --kv-cache-dtype or a shorter --length."
        return "\n".join([*lines, f"Not one request of {plan['length']:,} tokens fits. {advice}"])
    lines.append(
        f"Requests of {plan['length']:,} tokens that fit at once: {plan['requests']:,} "
        f"({plan['requests_in_a_plain_pool']:,} if every layer kept every token)"
    )
    if (with_aiter := plan.get("requests_with_aiter", plan["requests"])) < plan["requests"]:
        lines.append(
            f"On AMD's GPUs that needs --attention-backend triton. Their default, aiter, fits "
            f"{with_aiter:,}."
        )
    return "\n".join([*lines, "", f"python -m sglang.launch_server {shlex.join(plan['flags'])}"])


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def _size(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)
