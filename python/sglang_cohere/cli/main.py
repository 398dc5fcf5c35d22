"""The `sglang-cohere` command."""

import argparse
import importlib.metadata
from collections.abc import Sequence
from typing import NoReturn

from sglang_cohere.cli import check_gpu, plan, verify
from sglang_cohere.cli.chat import command as chat
from sglang_cohere.cli.exits import run_command


def main() -> NoReturn:
    run_command(run)


def run(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, launch_flags = parser.parse_known_args(argv)
    if launch_flags and args.command not in ("chat", "verify", "check-gpu"):
        parser.error(f"unrecognized arguments: {' '.join(launch_flags)}")
    if args.command == "chat":
        return chat.run(args, launch_flags)
    if args.command == "verify":
        return verify.run(args, launch_flags)
    if args.command == "check-gpu":
        return check_gpu.run(args, launch_flags)
    if args.command == "plan":
        return plan.run(args)
    if args.command == "demo":
        from sglang_cohere.cli.demo import run_demo

        run_demo(args.model, args.launch_flags)
    else:
        from sglang_cohere.evals.twin import ensure_twin

        print(ensure_twin(args.source, args.lean))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sglang-cohere")
    versions = (importlib.metadata.version(name) for name in ("sglang-cohere", "sglang"))
    parser.add_argument(
        "--version", action="version", version="%(prog)s {} on SGLang {}".format(*versions)
    )
    commands = parser.add_subparsers(dest="command", required=True)
    chat.add_arguments(
        commands.add_parser(
            "chat",
            help="talk with a model in the terminal",
            epilog="All other flags go to SGLang's launcher. Name the model before them.",
            allow_abbrev=False,
        )
    )
    demo = commands.add_parser(
        "demo",
        help="serve a model, chat with it and score a few questions",
        epilog="Flags that follow the model go to SGLang's launcher.",
    )
    demo.add_argument("model", nargs="?", help="a model id or path (default: a small stand-in)")
    demo.add_argument("launch_flags", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    twin = commands.add_parser("twin", help="build a stand-in model and print its path")
    twin.add_argument(
        "source",
        nargs="?",
        help="a Llama on Hugging Face (default: SmolLM2-135M-Instruct; with --lean, its 1.7B)",
    )
    twin.add_argument(
        "--lean", action="store_true", help="use RMSNorm, which keeps the source's width"
    )
    verify.add_arguments(
        commands.add_parser(
            "verify",
            help="check that a model is served right on this machine",
            epilog="All other flags go to SGLang's launcher.",
            allow_abbrev=False,
        )
    )
    check_gpu.add_arguments(
        commands.add_parser(
            "check-gpu",
            help="prove the kernels, the answers and the speed on this GPU, with no checkpoint",
            epilog="All other flags go to SGLang's launcher.",
            allow_abbrev=False,
        )
    )
    plan.add_arguments(commands.add_parser("plan", help="say what fits, and how to launch it"))
    return parser
