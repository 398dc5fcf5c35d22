"""The command line of `sglang-cohere chat`."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="a model id, a folder or a GGUF file")
    add("--url", help="join this server, and start none")
    add("--api-key", help="with --url, the default is $SGLANG_API_KEY")
    add("--file", type=Path, action="append", default=[], help="a text to cite, or an image")
    add("--system", help="the system prompt")
    add("--documents-first", action="store_true", help="read the files before the first question")


def run(args: argparse.Namespace, launch_flags: Sequence[str]) -> int:
    from sglang_cohere.cli.chat import terminal
    from sglang_cohere.cli.chat.session import Session
    from sglang_cohere.cli.chat.starting import own_server
    from sglang_cohere.evals.client import Client

    if bool(args.model) == bool(args.url):
        raise ValueError("Name either a model to start, or a server to join with --url.")
    if args.url and launch_flags:
        raise ValueError(f"{launch_flags[0]} is for a server's start, and --url starts none.")
    # In a chat, Ctrl-C stops only the reply.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    session = Session(args.system, args.documents_first)
    for file in args.file:
        session.attach(file)
    question = None if sys.stdin.isatty() else terminal.piped_question()
    with contextlib.ExitStack() as stack:
        if args.url:
            url = args.url if "://" in args.url else f"http://{args.url}"
            key = args.api_key or os.environ.get("SGLANG_API_KEY")
            client = Client(url.rstrip("/").removesuffix("/v1"), key)
            client.get("/v1/models")
        else:
            client = stack.enter_context(own_server(args.model, launch_flags, args.api_key))
        if question:
            terminal.answer(session, client, question)
        else:
            terminal.converse(session, client)
    return 0
