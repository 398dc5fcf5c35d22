"""Runs an engine in a process of its own, which may have another Python environment."""

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import sglang_cohere
from sglang_cohere.evals.process_group import process_group


class RemoteEngine:
    """Passes each method call on as a line of JSON."""

    def __init__(self, process: "subprocess.Popen[str]", log: IO[str]) -> None:
        self.pid = process.pid
        self._process = process
        self._log = log

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self.ask(method, *arguments)

    def ask(self, *message: Any) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps(message), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        self._log.seek(0)
        raise RuntimeError(f"A peer stopped. Its log ends:\n{self._log.read()[-3000:]}")


@contextlib.contextmanager
def run_remotely(engine: str, *arguments: Any, python: str = sys.executable) -> Iterator[Any]:
    """`engine` is a class in this package, as `module:name`."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        # Only our own code, so that the peer's environment keeps its own libraries.
        for package in (Path(sglang_cohere.__file__).parent, Path(__file__).parents[1]):
            (Path(folder) / package.name).symlink_to(package)
        with process_group(
            [python, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, "PYTHONPATH": folder},
        ) as process:
            remote = RemoteEngine(process, log)
            remote.ask(f"{__package__}.{engine}", *arguments)
            yield remote


def _answer_calls() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Engines print.
    name, *arguments = json.loads(sys.stdin.readline())
    engine = pkgutil.resolve_name(name)(*arguments)
    print("null", file=replies, flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    _answer_calls()
