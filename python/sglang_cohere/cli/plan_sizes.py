"""The numbers and the launch flags of one plan."""

import argparse
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang_cohere.host.launch.windows import keeps_hybrid_pool, keeps_shared_pool, window_arguments
from sglang_cohere.sizing.capacity import (
    CPU_POOL_SHARE,
    CPU_REQUESTS,
    GIB,
    Deployment,
    Widths,
    cpu_pool_tokens,
    gpu_reserve,
)
from sglang_cohere.sizing.pool_plan import CHAIN_TOKENS, SlidingNeeds
from sglang_cohere.spec import ModelSpec, parse_spec
from sglang_cohere.weights.config_file import read_config
from sglang_cohere.weights.gguf.folder import ensure_folder, stored_bytes
from sglang_cohere.weights.names import checkpoint_shapes
from sglang_cohere.weights.quantization import stated_bits, stored_quantization
from sglang_cohere.weights.shards import Shard, Stage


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
        "requests_by_default": _requests_by_default(args, deployment, room, length),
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
        raise ValueError("--quantization is int8, int5 or int4 with --cpu, and fp8 without it.")
    if args.kv_cache_dtype == "int8" and not args.cpu:
        raise ValueError("--kv-cache-dtype int8 is for a CPU. Add --cpu, or use fp8_e4m3.")
    if args.cpu and args.attention_backend:
        raise ValueError("--attention-backend is for a GPU. Drop it, or drop --cpu.")
    if args.attention_backend:
        # This refuses an unknown backend.
        window_arguments(1, args.attention_backend, args.attention_backend)
    ranks = Shard.of(spec, 0, args.devices // args.pp_size).ranks
    has_drafts = args.cpu and args.pp_size == 1 and ranks <= 2
    return Deployment(
        spec,
        ranks,
        _stages(spec, args.pp_size),
        SlidingNeeds(
            # Some GPU attention backends keep one more key than the window.
            window=(spec.window or 0) + (not args.cpu),
            chunk_tokens=512 if args.cpu else 2048 if args.memory < 35 else 4096,
            chunks_in_flight=args.pp_size if args.cpu or args.pp_size > 1 else 2,
            step_tokens=CHAIN_TOKENS if has_drafts else 1,
        ),
        kv_bytes=1 if args.kv_cache_dtype else 2,
        widths=_widths(args, spec, config),
        hybrid_pool=keeps_hybrid_pool(args.attention_backend),
        shared_pool=keeps_shared_pool(args.attention_backend) and args.pp_size == 1,
    )


def _requests_by_default(args: argparse.Namespace, plan: Deployment, room: int, length: int) -> int:
    free = room - max(map(plan.weight_bytes, plan.stages))
    if not args.cpu:
        return plan.requests_by_default(length, free, None)
    tokens = cpu_pool_tokens(max(length, plan.spec.context_length))
    return min(plan.requests_by_default(length, int(free * CPU_POOL_SHARE), tokens), CPU_REQUESTS)


def _widths(args: argparse.Namespace, spec: ModelSpec, config: Mapping[str, Any]) -> Widths:
    widths = Widths.under(args.quantization, args.cpu)
    if args.weight_bits:
        return dataclasses.replace(widths, matrix=args.weight_bits)
    if not (settings := stored_quantization(config, args.model)):
        return widths
    if args.quantization:
        raise ValueError("This checkpoint is quantised already. Drop --quantization.")
    if (file := Path(args.model)).suffix == ".gguf":
        count = sum(map(math.prod, checkpoint_shapes(spec).values()))
        return Widths.under(None, args.cpu, 8 * stored_bytes(ensure_folder(file)) / count)
    if not (bits := stated_bits(settings)):
        raise ValueError(
            "This checkpoint is quantised, and its settings name no width. Give --weight-bits, "
            "such as 4.9 for Q4_K_M."
        )
    return dataclasses.replace(widths, matrix=bits)


def _stages(spec: ModelSpec, count: int) -> tuple[Stage, ...]:
    if count == 1:
        return (Stage(spec, range(len(spec.layers))),)
    from sglang_cohere.host.launch.plan import stages_of

    return stages_of(spec, count)


def _reserve(args: argparse.Namespace, plan: Deployment, memory: float, length: int) -> float:
    if args.cpu:
        # SGLang's processes with a 256,000-token tokenizer, and its default fraction there.
        return 3.5 + 0.05 * memory
    context = max(length, plan.spec.context_length)
    return gpu_reserve(plan.spec, memory, plan.needs.chunk_tokens, context, args.attention_backend)


def _flags(args: argparse.Namespace, plan: Deployment, requests: int, length: int) -> list[str]:
    values = {
        "model-path": _checkpoint(args.model),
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


def _checkpoint(model: str) -> str:
    """What the launcher takes for this. A lone config file does not say where the weights are."""
    if (path := Path(model)).suffix != ".json":
        return model.rstrip("/") or "/"
    return str(path.parent) if path.name == "config.json" else "CHECKPOINT"
