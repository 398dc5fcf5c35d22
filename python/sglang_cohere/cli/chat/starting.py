"""Starts a server that suits this machine, and says what was chosen."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from sglang_cohere.cli import plan
from sglang_cohere.cli.chat.screen import printable
from sglang_cohere.cli.plan_sizes import make_plan
from sglang_cohere.evals.server import Server, StartError, serve
from sglang_cohere.host.launch.prompt_cache import prompt_folder
from sglang_cohere.settings import PROMPT_CACHE
from sglang_cohere.sizing.capacity import GIB
from sglang_cohere.sizing.machine import Machine, this_machine

_USEFUL_TOKENS = 8192


@contextlib.contextmanager
def own_server(model: str, flags: Sequence[str], api_key: str | None) -> Iterator[Server]:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    machine = this_machine(wants_cpu=False)
    has_chosen = any(flag.startswith("--quantization") for flag in flags)
    if not machine.gpus and not has_chosen and (size := _size_that_does_not_fit(model, machine)):
        flags = [*flags, "--quantization", "int4"]
        console.print(
            f"Rounding the weights to int4: in 16 bits they take {size / GIB:.1f} GiB, and "
            f"{machine.memory:.1f} GiB are free."
        )
    # A GPU reads a prompt in moments, and its cache would take much of the main memory.
    wish = PROMPT_CACHE.text() or ("0" if machine.gpus else "1")
    if folder := prompt_folder(wish):
        console.print(f"Keeping what the model reads in {folder} ({PROMPT_CACHE.name}=0 does not).")
    flags = [*flags, *(["--api-key", api_key] if api_key else [])]
    with serve(model, *flags, env={PROMPT_CACHE.name: wish}, api_key=api_key, wait=False) as server:
        _wait(server, console)
        yield server


def _size_that_does_not_fit(model: str, machine: Machine) -> int | None:
    parser = argparse.ArgumentParser()
    plan.add_arguments(parser)
    options = ["--cpu", "--memory", str(machine.memory), "--length", str(_USEFUL_TOKENS)]
    # These plans fail for a checkpoint that is quantised already, and for what the launcher will
    # refuse in better words.
    with contextlib.suppress(ValueError):
        make_plan(parser.parse_args([*options, "--quantization", "int4", "--", model]))
        plain = make_plan(parser.parse_args([*options, "--", model]))
        return None if plain["requests"] else plain["weight_bytes"]
    return None


def _wait(server: Server, console: Console) -> None:
    def last_line() -> Text:
        line = "".join(server.log.strip().splitlines()[-1:])
        return Text(printable(f"Starting: {line}"), "dim", no_wrap=True, overflow="ellipsis")

    live = Live(console=console, get_renderable=last_line, refresh_per_second=1, transient=True)
    try:
        with live if console.is_terminal else contextlib.nullcontext():
            server.wait_until_ready()
    except StartError as error:
        if (refusal := error.log.rpartition("\nerror: "))[1]:
            raise ValueError(refusal[2].strip()) from None
        raise
