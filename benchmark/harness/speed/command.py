"""The command line of benchmark/speed/bench_cpu.py."""

import argparse
import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.peers.gguf_files import ensure_gguf, ensure_repeated_gguf
from harness.peers.ik_llama import IkBuild
from harness.speed.engines import IK_INT4, LLAMA_INT4, PEERS, WIDTHS, Lineup, our_server
from harness.speed.report import Report, describe_machine, read_quality, table
from harness.speed.rounds import Plan, measure_idle, measure_width
from sglang_cohere.cpu.threads import claim_cores
from sglang_cohere.evals.random_model import (
    COMMAND_R7B,
    NORTH_DEEP,
    NORTH_TENTH,
    R7B_EIGHTH,
    SMALL,
    write_random_model,
    write_repeated_model,
)
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.cache import cache_folder

_SHAPES = {
    "r7b-8": R7B_EIGHTH,
    "r7b": COMMAND_R7B,
    "north-10": NORTH_TENTH,
    "north-deep": NORTH_DEEP,
}
# The same KV cache, for a fraction of the arithmetic.
_THIN = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 256}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 when a target is missed."""
    args = _parser().parse_args(argv)
    quality = read_quality(args.quality) if args.quality else None
    claim_cores(rank=0, ranks=1)  # The same threads as a server takes.
    spec = parse_spec(_SHAPES[args.shape])
    whole = args.shape == "r7b"
    long_rounds = int(args.shape == "r7b-8") if args.long_rounds is None else args.long_rounds
    # At full size only one engine fits in memory.
    plan = Plan(spec, args.rounds, long_rounds, args.steps, one_at_a_time=whole)
    lineup = _lineup(args)
    report = Report(args.shape, describe_machine())
    print(", ".join(f"{key} {value}" for key, value in report.machine.items()))
    print(f"{args.shape} with random weights. Tokens a second: median (range).")
    for peer in lineup.absent_peers():
        print(f"{peer} is not installed, so it is not timed. docs/performance.md says how.")

    with tempfile.TemporaryDirectory() as folder:
        tiny = write_random_model(Path(folder) / "tiny", SMALL)
        idle = measure_idle(
            lambda: our_server(tiny, "bf16", "--tokenizer-path", str(lineup.checkpoint))
        )
    for width in args.widths:
        report.widths.append(result := measure_width(width, lineup.starters(width), plan))
        result.idle_bytes = idle.peak_bytes
        result.idle_start_seconds = idle.start_seconds
        print("", table(result, spec), sep="\n", flush=True)
        report.save(args.json)
    report.plot(args.plot, quality)
    misses = [miss for result in report.widths for miss in result.misses(spec)]
    print("", *(f"MISSED {miss}" for miss in misses), sep="\n")
    return 1 if misses else 0


def _lineup(args: argparse.Namespace) -> Lineup:
    drawn = "r7b-8" if args.shape == "r7b" else args.shape
    part, path = (cache_folder() / "random" / shape for shape in (drawn, args.shape))
    if not path.exists():
        print(f"Writing random weights to {path}", file=sys.stderr)
    if not part.exists():
        write_random_model(part, _SHAPES[drawn])
    if not path.exists():
        write_repeated_model(path, part, COMMAND_R7B)

    def gguf_file(kind: str) -> Path:
        return ensure_gguf(path, kind) if path == part else ensure_repeated_gguf(path, part, kind)

    def thin_gguf_file() -> Path:
        if not (thin := path.with_name(f"{path.name}-thin")).exists():
            write_random_model(thin, {**_SHAPES[args.shape], **_THIN})
        return ensure_gguf(thin, "F16")

    for output in (args.json, args.plot):
        output.parent.mkdir(parents=True, exist_ok=True)
    is_moe = "num_experts" in _SHAPES[drawn]
    # SGLang's own MoE class has no kernels for a plain CPU.
    peers = [p for p in args.peers if p != "sglang-stock" or not is_moe]
    return Lineup(
        path,
        gguf_file,
        tuple(peers),
        thin_gguf_file,
        args.vllm_python,
        tuple(args.llama_int4),
        args.ik_llama,
        tuple(args.ik_int4),
        (True,) if args.ik_repacked else (False, True),
        ik_gguf_file=functools.partial(ensure_gguf, path, architecture="cohere2_moe")
        if is_moe
        else None,
        openvino_python=args.openvino_python,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Time sglang-cohere and its peers on this CPU.")
    add = parser.add_argument
    add(
        "--shape",
        choices=_SHAPES,
        default="r7b-8",
        help="part or all of Command R7B, or part of North",
    )
    add("--widths", nargs="+", choices=WIDTHS, default=WIDTHS)
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--llama-int4", nargs="+", choices=LLAMA_INT4, default=LLAMA_INT4, help="its formats")
    add("--ik-llama", type=IkBuild.at, metavar="FOLDER", help="that holds ik_llama.cpp's programs")
    add("--ik-int4", nargs="+", choices=IK_INT4, default=IK_INT4, help="its formats")
    add("--ik-repacked", action="store_true", help="time it only with -rtr")
    add("--rounds", type=int, choices=range(1, 100), metavar="N", default=3)
    add("--long-rounds", type=int, help="of the 8k and MMLU loads (1 for r7b-8, else 0)")
    add("--steps", type=int, choices=range(1, 200), metavar="N", default=24, help="of decode")
    add("--vllm-python", help="the python of an environment that has vLLM's CPU build")
    add("--openvino-python", help="that of one with openvino-genai and optimum-intel")
    add("--json", type=Path, default=Path("results/speed.json"))
    add("--plot", type=Path, default=Path("results/speed.svg"))
    add("--quality", type=Path, metavar="FILE", help="of compare_formats.py, to add to the plot")
    return parser
