"""Runs the stock launcher on loopback for as long as it is needed."""

import contextlib
import importlib.metadata
import os
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sglang_cohere.evals.client import Client, RequestError
from sglang_cohere.evals.process_group import process_group
from sglang_cohere.plugin import needs_our_platform

OUR_BANNER = "sglang-cohere serves"
_READY = "The server is fired up and ready to roll"
_LOG_LINES_SHOWN = 30
# A server listens long after its port is chosen. Linux hands out ports above these meanwhile.
_PORTS = range(20_000, 30_000)


class StartError(RuntimeError):
    def __init__(self, reason: str, log: str) -> None:
        super().__init__(_with_tail(reason, log))
        self.log = log


class Server(Client):
    def __init__(
        self, port: int, process: Any, log_file: Path, ready_line: str, api_key: str | None
    ) -> None:
        super().__init__(f"http://127.0.0.1:{port}", api_key)
        self.pid: int = process.pid
        self._port = port
        self._process = process
        self._log_file = log_file
        self._ready_line = ready_line

    @property
    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    def wait_until_ready(self, seconds: float | None = None) -> None:
        started = time.monotonic()
        while self._ready_line not in self.log or not _is_open(self._port):
            if self._process.poll() is not None:
                raise StartError("The server stopped while starting.", self.log)
            if seconds and time.monotonic() - started > seconds:
                raise StartError(f"The server is not up after {seconds} s.", self.log)
            time.sleep(0.25)


def serve(
    model: str | Path, *flags: object, is_admin: bool = False, **options: Any
) -> contextlib.AbstractContextManager[Server]:
    """Starts the stock launcher. The options are those of `serve_command`."""
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model)]
    if is_admin:  # The profiler needs this.
        options["api_key"] = secrets.token_hex()
        command += ["--admin-api-key", options["api_key"]]
    return serve_command([*command, *map(str, flags)], _READY, **options)


@contextlib.contextmanager
def serve_command(
    command: Sequence[str],
    ready_line: str,
    env: Mapping[str, str] | None = None,
    start_seconds: float | None = 900,
    api_key: str | None = None,
    wait: bool = True,
) -> Iterator[Server]:
    """Starts a server on a free port, and ends every process of it afterwards."""
    port = _free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile(prefix="sglang-", suffix=".log") as log,
        process_group(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
        ) as process,
    ):
        server = Server(port, process, Path(log.name), ready_line, api_key)
        if wait:
            server.wait_until_ready(start_seconds)
        try:
            yield server
        except RequestError as error:
            if error.status:
                raise
            # The log is about to be deleted, and only it says why the server stopped.
            raise RequestError(_with_tail(str(error), server.log)) from None


@contextlib.contextmanager
def serve_stock(model: str | Path, *flags: object) -> Iterator[Server]:
    """SGLang's own class. On a plain CPU it gets our platform, without which it cannot start."""
    plugins = importlib.metadata.entry_points(group="sglang.srt.plugins").names
    env = {"SGLANG_PLUGINS": ",".join(sorted(plugins - {"cohere"})) or "unused"}
    if needs_our_platform() and not os.environ.get("SGLANG_PLATFORM"):
        env["SGLANG_PLATFORM"] = "cohere_cpu"
    with serve(model, *flags, is_admin=True, env=env, start_seconds=None) as server:
        if OUR_BANNER in server.log:
            raise RuntimeError("Our class serves where SGLang's own should.")
        yield server


def _with_tail(reason: str, log: str) -> str:
    return "\n".join([f"{reason} Its log ends:", *log.splitlines()[-_LOG_LINES_SHOWN:]])


def _is_open(port: int) -> bool:
    """With no warm-up, a server says that it is ready before it listens."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("No port on 127.0.0.1 could be opened.")
